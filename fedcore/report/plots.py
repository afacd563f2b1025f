"""Draws charts as inline SVG.

matplotlib draws only lines and numbers. Titles, axis labels and legends are HTML, where they wrap, are escaped like
all other text, and cannot be taken for mathematics.
"""

import io
import itertools
import re
import threading
from typing import Any

import matplotlib
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fedcore.report.charts import Chart

_STYLE: dict[Any, Any] = {key: value for key, value in matplotlib.rcParamsDefault.items() if key != "backend"} | {
    "svg.fonttype": "none",
    "svg.hashsalt": "fedcore",
    "font.size": 9,
    "axes.edgecolor": "#8b96a0",
    "axes.formatter.useoffset": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e3e8ec",
    "xtick.labelcolor": "#4d5a66",
    "ytick.labelcolor": "#4d5a66",
    "xtick.bottom": False,
    "ytick.left": False,
}
# In points.
_WIDE, _NARROW, _HEIGHT, _LEFT, _RIGHT = 302, 204, 187, 32, 10
_MOST_MARKERS = 20
_LARGEST = 1e100
# matplotlib's settings are global, and a console draws on its own threads while a run writes its report.
_DRAWING = threading.Lock()


class Plots:
    """Draws one page's charts. Those of one size share a figure, since making one takes longer than drawing on it."""

    def __init__(self) -> None:
        self._serial = itertools.count(1)
        self._canvases: dict[bool, FigureCanvasSVG] = {}

    def draw(self, chart: Chart, narrow: bool) -> Markup:
        """The attributes and contents of an <svg> element."""
        buffer, width = io.StringIO(), _NARROW if narrow else _WIDE
        with _DRAWING, matplotlib.rc_context(_STYLE):
            if narrow not in self._canvases:
                figure = Figure(figsize=(width / 72, _HEIGHT / 72), frameon=False)
                figure.add_axes((_LEFT / width, 0.09, 1 - (_LEFT + _RIGHT) / width, 0.85))
                self._canvases[narrow] = FigureCanvasSVG(figure)
            _plot(self._canvases[narrow].figure.axes[0], chart)
            self._canvases[narrow].print_svg(buffer)  # type: ignore[no-untyped-call]
        svg = buffer.getvalue()
        body = svg[svg.index('<g id="figure_1">') : svg.rindex("</svg>")]
        # Ids must be unique on the page, and the page's font is already there.
        body = re.sub(r'(?<=<g) id="[^"]*"|font-family: [^;"]*;? ?', "", body)
        body = re.sub(r'(id="|href="#|url\(#)', rf"\g<1>c{next(self._serial)}", body)
        return Markup(f'viewBox="0 0 {width} {_HEIGHT}">' + re.sub(r"\s+", " ", body))


def _plot(axes: Axes, chart: Chart) -> None:
    for drawn in list(axes.lines):
        drawn.remove()
    xs: list[float] = []
    ys: list[float] = []
    for line in chart.lines:
        points = [(x, y) for x, y in line.points if abs(x) < _LARGEST and abs(y) < _LARGEST]
        x, y = [x for x, _ in points], [y for _, y in points]
        marker = "o" if len(points) <= _MOST_MARKERS else ""
        dashes = (0, line.dashes) if line.dashes else "-"
        axes.plot(x, y, color=line.colour, ls=dashes, lw=1.6, marker=marker, ms=2.6, clip_on=False)
        xs, ys = xs + x, ys + y
    if chart.diagonal:
        both = xs + ys
        ends = [0.0, 1.0] if all(0 <= value <= 1 for value in both) else [min(both), max(both)]
        axes.plot(ends, ends, color="#8b96a0", ls=(0, (3, 3)), lw=0.9, zorder=1.5)
        xs = ys = ends
    elif not chart.by_round and all(0 <= value <= 1 for value in xs + ys):
        xs, ys = [*xs, 0.0], [0.0, 1.0]
    ys = [*ys, 0.0] if chart.from_zero else ys
    whole = chart.from_zero and all(float(value).is_integer() for value in ys) and max(ys) > 1
    axes.set_xticks(across := ticks([*xs, 0.0] if chart.by_round else xs, chart.by_round))
    axes.set_yticks(up := ticks(ys, whole))
    axes.set(xlim=(across[0], across[-1]), ylim=(up[0], up[-1]))


def ticks(values: list[float], whole: bool) -> list[float]:
    """Round numbers that enclose the values, and are few enough digits apart to fit beside the axis."""
    low, high = min(values, default=0.0), max(values, default=1.0)
    margin = max(0.01 * max(abs(low), abs(high)) - (high - low), 0.0) / 2 if low or high else 0.5
    locator = MaxNLocator(6, steps=[1, 2, 5, 10], integer=whole)
    return list(locator.tick_values(low - margin, high + margin))
