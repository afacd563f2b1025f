"""What a line chart shows."""

from collections.abc import Sequence
from dataclasses import dataclass

# Colours that the colour-blind can tell apart, and dashes for a monochrome printer.
_COLOURS = ("#0b5c8e", "#d55e00", "#009e73", "#8a4f9e", "#b38600", "#56b4e9", "#444444")
_DASHES = ((), (4, 1.5), (1, 1.5), (6, 1.5, 1, 1.5))


@dataclass(frozen=True)
class Line:
    label: str
    points: Sequence[tuple[float, float]]
    style: int = 0

    @property
    def colour(self) -> str:
        return _COLOURS[self.style % len(_COLOURS)]

    @property
    def dashes(self) -> tuple[float, ...]:
        return _DASHES[self.style % len(_DASHES)]


@dataclass(frozen=True)
class Chart:
    title: str
    x_label: str
    y_label: str
    lines: Sequence[Line]
    note: str = ""
    diagonal: bool = False
    by_round: bool = False
    from_zero: bool = False
