"""A model's estimates in writing, with as many digits as their precision deserves."""

import math
from dataclasses import dataclass

from fedcore.report.notation import one_line
from fedcore.report.tables import TextTable, text_table
from fedcore.results.formats import Estimate, Estimates

DASH = "–"
"""Stands for a number that is not given."""

_MOST_PLACES = 9
_LARGEST_RATIO = math.log(1e6)


@dataclass(frozen=True)
class Written:
    value: str
    interval: str


def is_intercept(row: Estimate) -> bool:
    return "(intercept)" in row.term


def as_read(row: Estimate, is_ratio: bool) -> Written:
    """The estimate and its interval, as ratios or as they are."""
    figures = (row.estimate, row.conf_low, row.conf_high)
    places, write = (_ratio_places(row), ratio) if is_ratio else (_places(row), _decimal)
    value, low, high = (DASH if figure is None else write(figure, places) for figure in figures)
    return Written(value, DASH if low == high == DASH else f"{low} to {high}")


def ratio(logarithm: float, places: int = 2) -> str:
    """From its logarithm, since the ratio itself may overflow."""
    if abs(logarithm) > _LARGEST_RATIO:
        return {math.inf: "∞", -math.inf: "0"}.get(logarithm, ">1e6" if logarithm > 0 else "<1e−6")
    value = math.exp(logarithm)
    power = math.floor(math.log10(value))
    return f"{value:,.{max(places - power - (power < 0), 0)}f}"


def p_value(value: float | None) -> str:
    if value is None:
        return DASH
    return "<0.001" if value < 0.001 else ">0.99" if value > 0.99 else f"{value:.{3 if value < 0.1 else 2}f}"


def table(estimates: Estimates, *, brief: bool = False) -> TextTable:
    """A `brief` one leaves out the coefficients behind the ratios."""
    columns = ["Term", estimates.ratio or "Estimate", "95% interval", "p", "Coefficient", "Std. error"]
    kept = [0, 1, 5, 2, 3] if not estimates.ratio else range(4 if brief else 6)
    cells = [_cells(row, bool(estimates.ratio)) for row in estimates.rows]
    notes = [estimates.note]
    if estimates.ratio and any(is_intercept(row) and row.estimate is not None for row in estimates.rows):
        notes.append("An intercept's figure is the baseline, and not a ratio.")
    rows = [[row[place] for place in kept] for row in cells]
    return text_table(estimates.title, [columns[place] for place in kept], rows, note=" ".join(filter(None, notes)))


def _cells(row: Estimate, is_ratio: bool) -> list[str]:
    read, error = as_read(row, is_ratio), DASH if row.std_error is None else _decimal(row.std_error, _places(row))
    return [one_line(row.term), read.value, read.interval, p_value(row.p_value), as_read(row, False).value, error]


def _places(row: Estimate) -> int:
    """Enough for two digits of the standard error."""
    sizes = (row.std_error, _width(row) / 4, abs(row.estimate or 0) / 10)
    size = next((size for size in sizes if size and 0 < size < math.inf), 0.1)
    return max(1 - math.floor(math.log10(size)), 0)


def _ratio_places(row: Estimate) -> int:
    """Enough for two digits of the interval's width, so that a ratio per unit is not just 1.00."""
    size = next((size for size in (_width(row), abs(row.estimate or 0)) if 0 < size < math.inf), 1.0)
    return min(max(1 - math.floor(math.log10(size)), 2), _MOST_PLACES)


def _width(row: Estimate) -> float:
    return math.nan if row.conf_low is None or row.conf_high is None else row.conf_high - row.conf_low


def _decimal(value: float, places: int) -> str:
    if math.isinf(value):
        text = str(value).replace("inf", "∞")
    elif abs(value) >= 1e9 or places > _MOST_PLACES:
        text = f"{value:z.3g}"
    else:
        text = f"{value:z,.{places}f}"
    return text.replace("-", "−")
