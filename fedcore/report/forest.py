"""The layout of a forest plot. Places are in per cent of the axis."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from fedcore.report.estimates import DASH, as_read, is_intercept
from fedcore.report.notation import one_line, tick
from fedcore.report.plots import ticks
from fedcore.results.formats import Estimate, Estimates

_WIDEST_INTERVAL, _FARTHEST_EFFECT = math.log(50), math.log(1e4)
"""How far a ratio's axis stretches for the end of an interval, and for an estimate whose interval leaves out 1."""
_LADDERS = ((1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1,))
_MOST_TICKS = 7
_LETTER = 2.8
"""A digit's width on the narrowest axis."""
_MOST_UNEQUAL = 25
"""If one coefficient's reach is more times another's, a shared axis would hide the smaller."""
_SMALLEST, _LARGEST = 1e-100, 1e100

Marks = Sequence[tuple[float, str]]


@dataclass(frozen=True)
class Strip:
    term: str
    figures: str
    point: float | None = None
    bar: tuple[float, float] | None = None
    arrows: tuple[bool, bool] = (False, False)
    """Whether it runs off the left, and off the right."""
    ends: tuple[str, str] | None = None
    """Of its own axis, if it has one."""


@dataclass(frozen=True)
class Forest:
    title: str
    measure: str
    axis_label: str
    strips: Sequence[Strip]
    ticks: Marks
    null: float
    note: str

    @property
    def labels(self) -> Marks:
        """The ticks that have room for their text, from no effect outward."""
        kept: list[tuple[float, str]] = []
        for place, text in sorted(self.ticks, key=lambda mark: abs(mark[0] - self.null)):
            if all(abs(place - other) >= _LETTER * (2 + len(text) + len(beside)) / 2 for other, beside in kept):
                kept.append((place, text))
        return sorted(kept)


def forest(estimates: Estimates) -> Forest | None:
    rows, is_ratio = [row for row in estimates.rows if not is_intercept(row)], bool(estimates.ratio)
    if not (drawn := [row for row in rows if row.estimate is not None]):
        return None
    measure, no_effect = estimates.ratio or "Estimate", "1" if is_ratio else "0"
    notes = [f"A dot is an estimate, and its bar the 95% interval. The line at {no_effect} marks no effect."]
    reaches = [_reach(row) for row in drawn]
    if is_ratio or max(reaches) <= _MOST_UNEQUAL * min(reaches):
        marks = _ratio_marks(drawn) if is_ratio else _plain_marks(drawn)
        low, high = marks[0][0], marks[-1][0]
        strips = [_strip(row, is_ratio, low, high) for row in rows]
        placed, null = [(_place(value, low, high), text) for value, text in marks], _place(0, low, high)
        label = measure + ", on a logarithmic axis" * is_ratio
    else:
        strips, placed, null, label = [_on_own_axis(row) for row in rows], [(50.0, "0")], 50.0, measure
        notes.append(
            "The terms differ greatly in scale, so each has its own axis, whose ends are marked: compare a bar with"
            " the line, and not with other bars."
        )
    if any(any(strip.arrows) for strip in strips):
        notes.append("An arrow means that the interval runs off the axis.")
    if any(strip.bar and strip.bar[1] - strip.bar[0] < 2 and abs(strip.bar[0] - null) < 3 for strip in strips):
        notes.append("An effect for each of a column's units can lie near the line, and matter over many units.")
    return Forest(estimates.title, measure, label, strips, placed, null, " ".join(notes))


def _strip(row: Estimate, is_ratio: bool, low: float, high: float, ends: tuple[str, str] | None = None) -> Strip:
    if row.estimate is None:
        return Strip(one_line(row.term), DASH)
    written, bar = as_read(row, is_ratio), None
    left, right = row.estimate, row.estimate
    if row.conf_low is not None and row.conf_high is not None:
        left, right = row.conf_low, row.conf_high
        bar = _place(left, low, high), _place(right, low, high)
    point = _place(row.estimate, low, high) if low <= row.estimate <= high else None
    figures = written.value + f" ({written.interval})" * (written.interval != DASH)
    return Strip(one_line(row.term), figures, point, bar, (left < low, right > high), ends)


def _on_own_axis(row: Estimate) -> Strip:
    power = 10.0 ** math.floor(math.log10(reach := _reach(row)))
    end = next((step * power for step in (1, 2, 5) if step * power >= reach), 10 * power)
    return _strip(row, False, -end, end, (tick(-end), tick(end)))


def _place(value: float, low: float, high: float) -> float:
    return round(100 * (min(max(value, low), high) - low) / (high - low), 2)


def _values(row: Estimate, limit: float) -> list[float]:
    return [value for value in (row.estimate, row.conf_low, row.conf_high) if value is not None and abs(value) <= limit]


def _reach(row: Estimate) -> float:
    return max((abs(value) for value in _values(row, _LARGEST) if abs(value) > _SMALLEST), default=1.0)


def _span(values: Sequence[float], default: float) -> tuple[float, float]:
    """It has room on both sides of no effect."""
    low, high = min([0.0, *values]), max([0.0, *values])
    margin = (high - low) / 20 if high - low > 1e-12 * default else default
    return min(low, -margin), max(high, margin)


def _round_numbers(low: float, high: float) -> list[float]:
    """Whole multiples of their step, so that no effect is exactly 0."""
    found = ticks([low, high], whole=False)
    step = float(found[1] - found[0])
    return [round(value / step) * step for value in found]


def _plain_marks(rows: Sequence[Estimate]) -> Marks:
    span = _span([value for row in rows for value in _values(row, _LARGEST)], max(map(_reach, rows)))
    return [(value, tick(value)) for value in _round_numbers(*span)]


def _ratio_marks(rows: Sequence[Estimate]) -> Marks:
    """Logarithms of round ratios. An enormous interval does not stretch them, as that would squash the rest."""
    values = []
    for row in rows:
        is_clear = row.conf_low is None or row.conf_high is None or not row.conf_low <= 0 <= row.conf_high
        within = _values(row, _FARTHEST_EFFECT if is_clear else _WIDEST_INTERVAL)
        # Of an interval that dwarfs any axis, the estimate says nothing.
        values += within if is_clear or len(within) > 1 else []
    low, high = _span(values, math.log(9))
    if high - low < math.log(2):
        steps = _round_numbers(math.expm1(low), math.expm1(high))
        return [(math.log1p(step), tick(1 + step, 14)) for step in steps]
    for ladder in _LADDERS:
        rungs = [math.log(step * 10.0**power) for power in range(-5, 6) for step in ladder]
        first, last = max(rung for rung in rungs if rung <= low), min(rung for rung in rungs if rung >= high)
        if len(chosen := [rung for rung in rungs if first <= rung <= last]) <= _MOST_TICKS:
            break
    return [(rung, tick(math.exp(rung))) for rung in chosen]
