"""Several clients' examples as one set in which patients can still be counted."""

from collections.abc import Sequence
from dataclasses import replace

from fedcore.trusted.examples import Examples, pooled


def with_patients(parts: Sequence[Examples]) -> Examples:
    """As in a real run, patients are not matched across clients."""
    whole = pooled(parts)
    if all(part.unit_count == len(part) for part in parts):
        return whole
    rows, start = whole.rows.tolist(), 0
    units = [""] * (max(rows) + 1)
    for part in parts:
        for positions in part.by_unit:
            for position in positions:
                units[rows[start + position]] = str(start + positions[0])
        start += len(part)
    return replace(whole, units=units)
