"""A sweep's table and plots, as one page of HTML."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from fedcore.report import notation as write
from fedcore.report.charts import Chart, Line
from fedcore.report.overview import Caution
from fedcore.report.pages import render
from fedcore.report.plots import ticks
from fedcore.report.results import metric_by_round, scores_axis
from fedcore.report.tables import text_table
from fedcore.sweep.results import Results, Row

_MOST_PLOTS = 3
_MOST_LINES = 12


@dataclass(frozen=True)
class Strip:
    """Places are in per cent of the axis."""

    label: str
    scores: Sequence[float]
    mean: float
    reach: float


@dataclass(frozen=True)
class Plot:
    title: str
    ticks: Sequence[tuple[float, str]]
    strips: Sequence[Strip]


def sweep_page(results: Results) -> str:
    columns, rows = results.table(results.metrics)
    plotted = results.leading(_MOST_PLOTS)
    return render(
        "sweep.html",
        results=results,
        scored=scores_axis(*(run for row in results.rows for run in row.runs)),
        cautions=_cautions(results),
        table=text_table("", columns, rows, range(len(results.keys)), " ".join(results.notes())),
        spreads=[_plot(results, metric) for metric in plotted],
        curves=[chart for metric in plotted[:2] if (chart := _curves(results, metric))],
    )


def _cautions(results: Results) -> list[Caution]:
    found = []
    failed = sum(row.failed for row in results.rows)
    if failed:
        found.append(Caution(f"{write.count(failed, 'run')} failed.", "Each one's own report says why.", True))
    if left := sum(row.planned - len(row.runs) for row in results.rows) - failed:
        text = f"It has {write.count(left, 'run')} still to finish. The same command carries on."
        found.append(Caution("The sweep has not ended.", text, True))
    return [*found, Caution("This was a simulation.", "One computer held every client's data.")]


def _plot(results: Results, metric: str) -> Plot:
    spreads = [(row, spread) for row in results.rows if (spread := row.spread(metric))]
    ends = [spread.mean + side * (spread.deviation or 0) for _, spread in spreads for side in (-1, 1)]
    marks = ticks([*ends, *(score for _, spread in spreads for score in spread.scores)], whole=False)
    scale = 100 / (marks[-1] - marks[0])

    def place(value: float) -> float:
        return round((value - marks[0]) * scale, 2)

    strips = [
        Strip(row.setting.label, list(map(place, each.scores)), place(each.mean), (each.deviation or 0) * scale)
        for row, each in spreads
    ]
    return Plot(write.metric(metric), [(place(mark), f"{round(mark, 12):g}") for mark in marks], strips)


def _curves(results: Results, metric: str) -> Chart | None:
    lines = [Line(row.setting.label, _mean_by_round(row, metric), style) for style, row in enumerate(results.rows)]
    lines = [line for line in lines if line.points]
    if len(lines) > _MOST_LINES or not any(len(line.points) > 1 for line in lines):
        return None
    return Chart(write.metric(metric), "Round", "Mean over the seeds", lines, by_round=True)


def _mean_by_round(row: Row, metric: str) -> list[tuple[float, float]]:
    """Only rounds that every seed reached, so that no step in the line comes from a run that stopped early."""
    runs = [dict(metric_by_round(run, metric)) for run in row.runs]
    shared = [number for number in (runs[0] if runs else ()) if all(number in run for run in runs)]
    return [(number, statistics.fmean(run[number] for run in runs)) for number in shared]
