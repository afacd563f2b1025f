"""A binary model's curves and tables, from each class's histogram of the logit.

Under DP, a count of exactly 0 lies beyond all rows, and has been cleared of its noise.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fedcore.api import Curve, Table, Totals
from fedcore_clients.scores.ranking import (
    average_precision,
    average_precision_interval,
    plausible,
    smaller_class,
    tied_share,
)
from fedcore_clients.scores.recalibration import intercept_and_slope
from fedcore_clients.scores.suppression import HIDDEN, cuts, fewest, hidden_in_confusion, is_small, legend
from fedcore_clients.scores.uncertainty import (
    MOST_NOISE,
    Interval,
    blur,
    lost_in_noise,
    positive_limit,
    widened,
    wilson,
)

_POINTS = 100
_GROUPS, _LEAST_GROUP = 10, 10
_CLEAR = 3.0
"""A count is drawn from only if it is this many times its noise."""
_MOST_TIED = 1 / 3
"""With more of the pairs than this in one bin, the bins are too wide to give an average precision."""
_UNSEEN = 3
"""The bins that were cleared may have held rows: about as many as the noise of this many bins."""

# Among the true negatives, false positives, false negatives and true positives: the right ones, and the wrong ones.
_RATES = {
    "Sensitivity (recall)": ([3], [2]),
    "Specificity": ([0], [1]),
    "Precision (positive predictive value)": ([3], [1]),
    "Negative predictive value": ([0], [2]),
    "Prevalence": ([2, 3], [0, 1]),
}
_CALIBRATION = ("Calibration intercept", "Calibration slope")


@dataclass(frozen=True)
class Patients:
    """How many patients there are in each cell of a confusion table."""

    cells: list[list[int]]
    repeats: int

    @classmethod
    def of(cls, totals: Totals, rows: Tensor) -> "Patients":
        """`rows` has each cell's rows. They stand in under DP, where a patient counts as one row."""
        cells = totals.sums.get("confusion.patients", rows).reshape(rows.shape)
        return cls(cells.round().clamp(min=0).long().tolist(), totals.repeats)

    def by_class(self) -> list[int]:
        return [fewest(own, self.repeats) for own in self.cells]


@dataclass(frozen=True)
class Decisions:
    """The true negatives, false positives, false negatives and true positives at a threshold."""

    threshold: float
    rows: Tensor
    variances: Tensor
    """Those of the DP noise in `rows`."""
    plausible: Tensor
    """The same rows, with none negative."""
    class_noise: float

    @classmethod
    def at_half(cls, counts: Tensor, noise: float) -> "Decisions":
        """From the histogram of the logit, whose middle edge is 0."""
        by_cell = counts.reshape(4, -1)
        variances = noise**2 * (by_cell.count_nonzero(1) + _UNSEEN)
        return cls(0.5, by_cell.sum(1), variances, plausible(counts).reshape(4, -1).sum(1), _class_noise(counts, noise))

    @classmethod
    def counted(cls, threshold: float, rows: Tensor, noise: float) -> "Decisions":
        return cls(threshold, rows, torch.full_like(rows, noise**2), rows.clamp(min=0), _class_noise(rows, noise))

    def rate(self, right: list[int], wrong: list[int]) -> tuple[float, float]:
        """The rate, and the deviation of its noise by the delta method."""
        cells = self.rows.clamp(min=0)
        among = cells[right + wrong].sum()
        rate = cells[right].sum() / among
        variance = (1 - rate) ** 2 * self.variances[right].sum() + rate**2 * self.variances[wrong].sum()
        return float(rate), float(variance.sqrt() / among)


def curves(
    counts: Tensor, risks: Tensor, noise: float, caveat: str, min_cell: int, patients: Patients, ranks: bool
) -> list[Curve]:
    """None if a class is absent, lost in the noise, or so small that the steps would count it.

    `risks` has each bin's mean prediction, and `caveat` concerns calibration. `ranks` asks for the curves of the
    ranking too.
    """
    if smaller_class(counts) < max(0.5, min_cell - 0.5, _class_noise(counts, noise)):
        return []
    negatives, positives = plausible(counts).chunk(2)
    bounds, coarse = list(range(len(negatives) + 1)), ""
    if min_cell > 1 and not noise:
        if min(patients.by_class()) < min_cell:
            return []
        # A finer step would be one patient's rank and outcome.
        coarse = f"Steps are joined so that none rests on fewer than {min_cell} patients. AUROC is from before that."
        sides = negatives.tolist(), positives.tolist()
        bounds = cuts(
            sides, [min_cell * sum(rows) / each for rows, each in zip(sides, patients.by_class(), strict=True)]
        )
    wrong, right = (torch.cat([each.new_zeros(1), each.flip(0).cumsum(0)]) for each in (negatives, positives))
    fallout, recall = wrong / wrong[-1], right / right[-1]
    steps = len(negatives) - torch.tensor(bounds[::-1])
    kept = steps[_spaced((fallout + recall)[steps])]
    noisy, used = "", counts.reshape(2, -1).any(0)
    if noise:
        noisy = (
            f"From {int(used.sum())} bins for each class, each with DP noise of about ±{noise:.0f} rows, adjusted so "
            f"that none is negative. There are about {right[-1]:,.0f} positives and {wrong[-1]:,.0f} negatives."
        )
    flagged = wrong + right
    passed = torch.cat([flagged.new_zeros(1), used.flip(0).cumsum(0)])
    clear = kept[flagged[kept] > _CLEAR * noise * (2 * passed[kept]).sqrt()]
    predicted, observed = _calibration(negatives, positives, risks, used, noise, set(bounds))
    method = "Each point is a group of rows with similar predictions."
    if noise:
        method += " Bins are merged until both outcomes outweigh the noise."
    ranking = [
        Curve(
            title="ROC curve",
            x_label="1 − specificity",
            y_label="Sensitivity",
            x=fallout[kept].tolist(),
            y=recall[kept].tolist(),
            diagonal=True,
            note=noisy or coarse,
        ),
        Curve(
            title="Precision and recall",
            x_label="Recall",
            y_label="Precision",
            x=recall[clear].tolist(),
            y=(right / flagged)[clear].tolist(),
            note=f"Chance gives a precision of {right[-1] / flagged[-1]:.3g}. {noisy}".strip(),
        ),
    ]
    calibration = Curve(
        title="Calibration",
        x_label="Predicted probability",
        y_label="Observed share",
        x=predicted,
        y=observed,
        diagonal=True,
        note=" ".join(filter(None, [method, noisy, caveat])),
    )
    return [curve for curve in [*(ranking if ranks else ()), calibration] if curve.x]


def measures(
    counts: Tensor,
    noise: float,
    decisions: Decisions,
    brier: tuple[float, Interval, float],
    min_cell: int,
    patients: Patients,
) -> Table:
    """`brier` has that score, its interval for sampling, and its noise."""
    rows: list[Sequence[str | float | None]] = []

    def add(name: str, score: float, interval: Interval, spread: float) -> None:
        rows.append([name, score, *widened(score, interval, spread)] if spread < MOST_NOISE else [name, *[None] * 3])

    clean, cells = plausible(counts), decisions.plausible
    # A patient's rows count as one in an interval, as in `by_patient`.
    weight = 1 - patients.repeats / max(float(cells.sum()), 1.0)
    for name, (right, wrong) in _RATES.items():
        among = float(cells[right + wrong].sum())
        # With the prevalence and the accuracy, any one of the other rates gives all four cells.
        told = patients.by_class() if name == "Prevalence" else [*patients.cells[0], *patients.cells[1]]
        if among < max(0.5, decisions.class_noise):
            rows.append([name, None, None, None])
        elif not noise and any(is_small(count, min_cell) for count in told):
            rows.append([name, HIDDEN, HIDDEN, HIDDEN])
        else:
            rate, spread = decisions.rate(right, wrong)
            add(name, rate, wilson(rate, weight * among), spread)
    has_small_class = not noise and any(is_small(count, min_cell) for count in patients.by_class())
    if has_small_class:
        rows.append(["Average precision", HIDDEN, HIDDEN, HIDDEN])
    elif noise and (lost_in_noise(counts.chunk(2)[1], noise) or not tied_share(clean) < _MOST_TIED):
        rows.append(["Average precision", None, None, None])
    elif smaller_class(counts) >= 0.5:
        score = float(average_precision(clean, bool(noise)))
        spread = blur(lambda draw: average_precision(plausible(draw), bool(noise)), counts, noise)
        add("Average precision", score, average_precision_interval(score, weight * clean, bool(noise)), spread)
    score, interval, spread = brier
    is_lost = noise and not spread < positive_limit(score, MOST_NOISE / 2)
    rows.append(["Brier score", *([None] * 3 if is_lost else [score, *widened(score, interval, spread)])])
    note = f"A row is predicted positive if its probability is over {decisions.threshold}."
    note += " A measure with no rows to count is left empty."
    if not noise:
        for name, fit in zip(_CALIBRATION, intercept_and_slope(counts, weight), strict=True):
            rows.append([name, HIDDEN, HIDDEN, HIDDEN] if has_small_class else [name, *(fit or (None, None, None))])
        note += " So is a slope of predictions that are all but equal, or that separate the classes. Risks that are"
        note += " right have a calibration intercept of 0, with the slope held at 1, and a slope of 1."
    else:
        note += " So is one that is lost in the DP noise. The intervals include that noise."
        note += " Average precision comes from bins, and may be off by about 0.01 more."
        note += " There is no calibration slope or intercept under DP."
    if any(HIDDEN in row for row in rows):
        note += f" {legend(min_cell)}"
    return Table(title="Performance", columns=["Measure", "Score", "95% from", "to"], rows=rows, note=note)


def confusion(
    cells: Tensor, label: str, classes: Sequence[str], noise: float, rule: str, min_cell: int, patients: Patients
) -> Table:
    """`cells` has a row for each true class, and `noise` is that of one cell."""
    counts = cells.round().clamp(min=0).long().tolist()
    # Noisy counts do not add up to a total, so a small one needs no others hidden with it.
    covered = set() if noise else hidden_in_confusion(patients.cells, min_cell, patients.repeats)
    shown = [
        [HIDDEN if is_small(count, min_cell) or (row, column) in covered else count for column, count in enumerate(own)]
        for row, own in enumerate(counts)
    ]
    note = rule + (f" Each count has DP noise of about ±{noise:.0f}." if noise else "")
    return Table(
        title="Confusion table",
        columns=[f"Actual {label}", *(f"Predicted {name}" for name in classes)],
        rows=[[name, *row] for name, row in zip(classes, shown, strict=True)],
        note=f"{note} {legend(min_cell)}" if any(HIDDEN in row for row in shown) else note,
    )


def _class_noise(counts: Tensor, noise: float) -> float:
    return noise * math.sqrt(int(counts.count_nonzero()) / 2)


def _spaced(length: Tensor) -> Tensor:
    """At most `_POINTS` places, evenly spread along a curve. `length` rises from 0 to 2."""
    places: Tensor = torch.searchsorted(length, torch.linspace(0, 2, _POINTS, dtype=length.dtype)).unique()
    return places


def _calibration(
    negatives: Tensor, positives: Tensor, risks: Tensor, used: Tensor, noise: float, bounds: set[int]
) -> tuple[list[float], list[float]]:
    """A group may end only at one of `bounds`."""
    rows = negatives + positives
    bins = torch.stack([rows, rows * risks, positives, used], 1)
    running = torch.cat([bins.new_zeros(1, 4), bins.cumsum(0)])
    least = max(float(rows.sum()) / _GROUPS, _LEAST_GROUP)

    def is_enough(start: int, end: int, least: float) -> bool:
        # By the outcomes expected, since a choice by those counted would favour the groups that noise has raised.
        size, expected, _, noises = (running[end] - running[start]).tolist()
        return bool(size >= least and min(expected, size - expected) >= _CLEAR * noise * math.sqrt(noises))

    ends = [0]
    for end in sorted(bounds):
        if is_enough(ends[-1], end, least):
            ends.append(end)
    if len(ends) > 1:
        ends = [*(ends if is_enough(ends[-1], len(rows), least / 2) else ends[:-1]), len(rows)]
    sizes, expected, observed, _ = running[ends].diff(dim=0).unbind(1)
    return (expected / sizes).clamp(0, 1).tolist(), (observed / sizes).clamp(0, 1).tolist()
