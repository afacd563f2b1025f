"""Figures and tables that a client app adds to a run's report."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Curve:
    title: str
    x_label: str
    y_label: str
    x: Sequence[float]
    y: Sequence[float]
    diagonal: bool = False
    """Draws y = x beside it, as for ROC and calibration."""
    note: str = ""


@dataclass(frozen=True, kw_only=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str | float | None]]
    """A cell is text, a number, or None for nothing."""
    note: str = ""
