"""Finds the row that names the columns, and each wanted column in it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches

from fedcore_clients.tables.findings import Findings
from fedcore_clients.tables.numerals import parse
from fedcore_clients.tables.spelling import key, listing, quote, tidy
from fedcore_clients.tables.table import Request

Row = tuple[int, list[str]]
"""The line on which a row begins, and its cells."""

SEARCHED_ROWS = 200
_NAMES_SHOWN = 200


@dataclass(frozen=True)
class Header:
    line: int
    cells: list[str]
    matches: int
    """How many of the wanted names it holds."""
    regular: int
    """How many of the sampled rows below it have as many cells."""
    rival: int | None
    """The first line above it that is as full."""


def find_header(sample: Sequence[Row], names: Sequence[str], line: int | None) -> Header | None:
    """The first row with the most wanted names. Failing that, the first that is as full as the rows of a table."""
    rows = [row for row in sample if _filled(row[1]) and line in (None, row[0])]
    if not rows:
        return None
    wanted = {key(name) for name in names}

    def matches(row: Row) -> int:
        return len(wanted.intersection(map(key, row[1]))) if wanted else 0

    best = next((row for row in rows if matches(row) == len(wanted)), None) or max(rows, key=matches)
    if not matches(best):
        usual = Counter(_filled(cells) for _, cells in rows).most_common(1)[0][0]
        full = [row for row in rows if _filled(row[1]) > max(usual * 0.6, min(usual - 1, 1))]
        width = Counter(len(cells) for _, cells in rows).most_common(1)[0][0]
        worded = [row for row in full[:5] if not any(map(parse, row[1]))]
        # A title with a separator in it can be as full as a sparse row, but is seldom as wide.
        best = next((row for row in worded if len(row[1]) >= width), (worded or full)[0])
    regular = sum(start > best[0] and len(cells) == len(best[1]) for start, cells in sample)
    rival = next((start for start, cells in rows if start < best[0] and _filled(cells) >= _filled(best[1])), None)
    return Header(best[0], best[1], matches(best), regular, rival)


def locate(cells: Sequence[str], request: Request, findings: Findings, line: int | None) -> dict[str, int]:
    """The position in a header of each column that is asked for."""
    found, names = [tidy(cell) for cell in cells], request.names
    by_key: dict[str, list[int]] = {}
    for position, name in enumerate(found):
        by_key.setdefault(key(name), []).append(position)
    lost = bool(names) and not any(key(name) in by_key for name in names)
    if lost and sum(parse(name) is not None for name in found) > len(found) / 2:
        what = f"this row holds {listing(found, 4)}, so no row seems to name the columns."
        findings.problem(what, "Add a first row that does. If there is one, set app.reading.header to its line.", line)
        return {}
    if lost and not request.everything:
        findings.problem(
            f"none of the job's columns ({listing(names, 4)}) is named here; the row holds {listing(found, 6)}.",
            "Check that this is the right file and that a row names its columns. If so, set separator, encoding or "
            "header in [app.reading].",
            line,
        )
        return {}
    claims = Counter(map(key, names))
    spare = {folded: found[positions[0]] for folded, positions in by_key.items() if folded and folded not in claims}
    located = {}
    for name in names:
        loose = by_key.get(key(name), [])
        exact = [position for position in loose if found[position] == tidy(name)]
        positions = exact or (loose if claims[key(name)] == 1 else [])
        if len(positions) == 1:
            located[name] = positions[0]
        elif positions:
            places = " and ".join(str(position + 1) for position in positions[:5])
            findings.problem(f"columns {places} are each named {quote(name)}.", "Rename all but one.", line)
        else:
            near = get_close_matches(key(name), spare, n=1)
            # Whoever drafts a job is looking for the label, which is often the last column.
            held = listing(filter(None, found), _NAMES_SHOWN) if request.everything else listing(filter(None, found))
            hint = f"Is it {quote(spare[near[0]])}?" if near else f"The file has {held}."
            findings.problem(f"there is no column {quote(name)}.", f"{hint} Correct the name.", line)
    for name in request.optional:
        if len(positions := by_key.get(key(name), [])) == 1:
            located[name] = positions[0]
    if names and not request.everything:
        return located
    copies, taken = Counter(found), set(located.values())
    findings.shared_names = [name for name, count in copies.items() if name and count > 1]
    located |= {name: at for at, name in enumerate(found) if name and copies[name] == 1 and at not in taken}
    return dict(sorted(located.items(), key=lambda item: item[1]))


def _filled(cells: Sequence[str]) -> int:
    return sum(1 for cell in cells if cell.strip())
