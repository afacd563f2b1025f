"""A data set's privacy budget, as the parts of one bar."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fedcore.trusted.privacy.notation import rounded_up

_SLIVER = 1e-6


@dataclass(frozen=True)
class Part:
    kind: str
    label: str
    epsilon: str
    start: float
    width: float
    """In percent of the bar, like `start`."""


@dataclass(frozen=True)
class Bar:
    total: float | None
    """None if the policy sets no budget."""
    parts: list[Part]
    is_overdrawn: bool
    without_dp: int
    """How many releases no ε covers."""


def bar(statement: Mapping[str, Any], wanted: float | None = None) -> Bar:
    """`statement` is the ledger's, and `wanted` what a job on offer would take."""
    total, spent, reserved = (statement[f"epsilon_{key}"] for key in ("budget", "spent", "reserved"))
    amounts = [("spent", "Spent", spent)]
    amounts += [("reserved", "Set aside for approved jobs", reserved)] * (reserved > _SLIVER)
    amounts += [("wanted", "This job would take", wanted)] if wanted else []
    taken = sum(amount for *_, amount in amounts)
    if total is not None:
        amounts.append(("left", "Left after it" if wanted else "Left", max(total - taken, 0.0)))
    scale, start, parts = 100 / (max(total or 0.0, taken) or 1), 0.0, []
    for kind, label, amount in amounts:
        figure = f"{round(amount, 6):.3g}" if kind == "left" else rounded_up(amount)
        parts.append(Part(kind, label, figure, start * scale, amount * scale))
        start += amount
    return Bar(total, parts, total is not None and taken > total + _SLIVER, statement["releases_without_dp"])
