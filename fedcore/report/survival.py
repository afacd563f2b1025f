"""The layout of survival curves above their numbers at risk. Places are in per cent of the plot, from its top left."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby

from fedcore.report.charts import Line
from fedcore.report.notation import one_line, tick
from fedcore.report.plots import ticks
from fedcore.results.formats import Group, SurvivalCurves

_MOST_BANDS = 4
"""More would hide each other, and the lines' dashes would repeat."""
_MOST_DOTS = 25
_TICK_GAP, _NUMBER_GAP = 7.5, 4.5
_FLOORS = (0.95, 0.9, 0.75)
"""Where the vertical axis may start, if nothing goes lower. Each leaves five round steps."""
_LARGEST = 1e100

Point = tuple[float, float]


@dataclass(frozen=True)
class Trace:
    line: Line
    path: str
    dots: str
    band: str
    at_risk: Sequence[tuple[float, str]]
    number: int
    number_at: Point | None
    """The place of the number that tells a crowded plot's lines apart."""


@dataclass(frozen=True)
class Survival:
    title: str
    x_label: str
    across: Sequence[tuple[float, str]]
    up: Sequence[tuple[float, str]]
    traces: Sequence[Trace]
    is_crowded: bool
    """Each band then gets a small plot of its own."""
    note: str


def survival(curves: SurvivalCurves) -> Survival:
    groups, is_crowded = curves.groups, len(curves.groups) > _MOST_BANDS
    times = [time for each in (curves.ticks, *(group.times for group in groups)) for time in each]
    times = [0.0, *(time for time in times if abs(time) < _LARGEST)]
    marks = list(curves.ticks) or [float(mark) for mark in ticks(times, whole=False)]
    times += [] if curves.ticks else marks
    start, end = min(times), max(times)
    lowest = min((share for group in groups for share in (*group.survival, *group.low) if share is not None), default=0)
    floor = next((floor for floor in _FLOORS if lowest >= floor), 0.0)

    def place(time: float, share: float) -> Point:
        x, y = (min(max(time, start), end) - start) / (end - start or 1), (1 - min(max(share, floor), 1)) / (1 - floor)
        return round(100 * x, 2), round(100 * y, 2)

    shown = _apart([place(mark, 1)[0] for mark in marks])
    lines = [_stretches(group, (group.survival,), place) for group in groups]
    heights = _dodged([line[-1][-1][0][1] if line and is_crowded else None for line in lines])
    traces = [
        Trace(
            Line(one_line(group.name), (), number),
            "".join(_path(point for (point,) in stretch) for stretch in line),
            "".join(f"M{x} {y}h0" for each in line if _is_dotted(group, each) for ((x, y),) in each),
            "".join(_band(stretch) for stretch in _stretches(group, (group.high, group.low), place)),
            [(x, _count(group.at_risk[index])) for index, x in shown.items() if index < len(group.at_risk)],
            number + 1,
            None if height is None else (line[-1][-1][0][0], height),
        )
        for number, (group, line, height) in enumerate(zip(groups, lines, heights, strict=True))
    ]
    notes = [curves.note, "Survival is known only at set times, which straight lines join."]
    notes += ["Shaded bands are 95% intervals."] * any(trace.band for trace in traces)
    notes += [f"The vertical axis starts at {floor:g}."] * bool(floor)
    return Survival(
        curves.title,
        curves.x_label,
        [(x, tick(marks[index])) for index, x in shown.items()],
        [(20.0 * step, tick(1 - (1 - floor) * step / 5)) for step in range(6)],
        traces,
        is_crowded,
        " ".join(filter(None, notes)),
    )


def _stretches(
    group: Group, columns: Sequence[Sequence[float | None]], place: Callable[[float, float], Point]
) -> list[list[list[Point]]]:
    """Each run of times at which every column is known, as the columns' points. No line bridges a gap."""
    rows = [
        [place(time, share) for share in shares if share is not None]
        for time, *shares in zip(group.times, *columns, strict=True)
    ]
    return [list(run) for is_known, run in groupby(rows, lambda points: len(points) == len(columns)) if is_known]


def _is_dotted(group: Group, stretch: Sequence[object]) -> bool:
    return len(group.times) <= _MOST_DOTS or len(stretch) == 1


def _path(points: Iterable[Point]) -> str:
    return "M" + "L".join(f"{x} {y}" for x, y in points)


def _band(stretch: Sequence[Sequence[Point]]) -> str:
    return _path([*(high for high, _ in stretch), *(low for _, low in reversed(stretch))]) + "z"


def _count(count: int | str) -> str:
    return f"{count:,}" if isinstance(count, int) else one_line(count)


def _apart(places: Sequence[float]) -> dict[int, float]:
    """The ticks that have room for their labels, by their index."""
    kept, last = {}, -_TICK_GAP
    for index, place in sorted(enumerate(places), key=lambda pair: pair[1]):
        if place - last >= _TICK_GAP:
            kept[index] = last = place
    return kept


def _dodged(heights: Sequence[float | None]) -> list[float | None]:
    """In the same order, moved just far enough apart to be read."""
    moved = dict(sorted(((index, y) for index, y in enumerate(heights) if y is not None), key=lambda pair: pair[1]))
    gap = min(_NUMBER_GAP, 100 / max(len(moved), 1))
    limit = 0.0
    for index in moved:
        moved[index] = max(moved[index], limit)
        limit = moved[index] + gap
    limit = 100.0
    for index in reversed(moved):
        moved[index] = round(min(moved[index], limit), 2)
        limit = moved[index] - gap
    return [moved.get(index) for index in range(len(heights))]
