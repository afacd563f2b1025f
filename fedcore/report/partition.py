"""The picture of a simulated partition: a column for each client, and a strip for each label."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from fedcore.report import notation as write
from fedcore.report.records import RunRecord

_STEPS = (0.0, 0.02, 0.05, 0.15, 0.3, 0.6)
_SHADES = ("#ffffff", "#e6eff6", "#c3dbec", "#8dbbda", "#4b93c3", "#14649a", "#08304d")
_METHODS = {
    "iid": "at random",
    "dirichlet": "with each label divided in shares drawn from a Dirichlet distribution",
    "shards": "in two shards each of the rows sorted by label",
}


@dataclass(frozen=True)
class Picture:
    text: str
    width: int
    sizes: str
    """An SVG path, as are the cells of each shade in `strips`."""
    strips: Sequence[tuple[str, Sequence[tuple[str, str]]]]
    legend: Sequence[tuple[str, str]]
    note: str


def picture(run: RunRecord) -> Picture | None:
    if (given := run.summary.partition) is None:
        return None
    labels, by_label = _named(run, given.labels), list(zip(*given.counts, strict=True))
    if given.more_labels:
        labels.append(f"{given.more_labels:,} more")
        by_label.append(tuple(rows - sum(counts) for counts, rows in zip(given.counts, given.rows, strict=True)))
    clients, tallest = run.summary.clients, max(*given.rows, 1)
    sizes = f"{given.fewest_rows:,} to " * (given.fewest_rows < given.most_rows) + write.count(given.most_rows, "row")
    method = _METHODS.get(str(run.options.get("simulation.partition")))
    text = (
        f"One data set was dealt to {write.count(clients, 'made-up client')}{f', {method}' if method else ''}."
        f" Each has {sizes}, test rows included. At the median client the commonest label has"
        f" {given.commonest_share:.0%} of the rows, against {given.commonest_share_pooled:.0%} in the whole data set."
    )
    note = f"Each column is a client, ordered by its commonest label. The tallest bar is {write.count(tallest, 'row')}."
    if isinstance(least := run.options.get("stats.min_cell"), int) and least > 1:
        note += f" A label that fewer than {least} of a client's patients have is left out of its column and its bar."
    if len(given.rows) < clients:
        note += f" {len(given.rows)} of the {clients:,} clients are drawn, at even steps in that order."
    return Picture(
        text,
        len(given.rows),
        "".join(f"M{place + 0.1:g} 1v-{rows / tallest:.3f}h.8V1z" for place, rows in enumerate(given.rows)),
        [(label, _cells(counts, given.rows)) for label, counts in zip(labels, by_label, strict=True)],
        list(zip(_SHADES, ["none", *(f"to {step:.0%}" for step in (*_STEPS[1:], 1))], strict=True)),
        note,
    )


def _cells(counts: Sequence[int], sizes: Sequence[int]) -> list[tuple[str, str]]:
    paths: dict[str, str] = defaultdict(str)
    for place, (count, rows) in enumerate(zip(counts, sizes, strict=True)):
        if count:
            paths[_SHADES[bisect_left(_STEPS, count / rows)]] += f"M{place} 0h1v1h-1z"
    return list(paths.items())


def _named(run: RunRecord, labels: Sequence[str]) -> list[str]:
    """The built-in apps number their classes in the job's order. Another app's numbers may mean anything."""
    app, classes = run.options.get("app.name"), None
    if app == "images":
        classes = run.options.get("app.classes")
    elif app == "tabular" and run.options.get("app.objective") in ("binary", "multiclass"):
        column = run.options.get(f"app.columns.{run.options.get('app.label')}")
        classes = column.get("values") if isinstance(column, dict) else None
    names = (
        {str(place): write.option("", name) for place, name in enumerate(classes)} if isinstance(classes, list) else {}
    )
    return [names.get(label, label) for label in labels]
