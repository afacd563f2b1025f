"""The accuracy, loss and confusion of a model that chooses one of several classes."""

import math
from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from fedcore.api import Histogram, Total, Totals
from fedcore_clients.scores.uncertainty import (
    MOST_NOISE,
    Interval,
    around_mean,
    mean_sums,
    positive_limit,
    unit_interval,
    wilson,
)

_MOST_CONFUSED = 20
"""With more classes than this, a confusion table is too large to read."""


def class_sums(
    choice: Callable[[Tensor], Tensor], loss: Callable[[Tensor, Tensor], Tensor], classes: int, private: bool
) -> dict[str, Total | Histogram]:
    """`choice` gives each example's predicted class, from the model's outputs."""
    sums: dict[str, Total | Histogram] = {
        "correct": Histogram(lambda outputs, targets: (choice(outputs) == targets).long(), size=2, share=3.0),
        **mean_sums("loss", loss, _loss_bound(classes) if private else None),
    }
    if not private and classes <= _MOST_CONFUSED:
        sums["confusion"] = cells = Histogram(
            lambda outputs, targets: targets * classes + choice(outputs), size=classes**2
        )
        sums["confusion.patients"] = replace(cells, distinct=True)
    return sums


def accuracy(totals: Totals) -> float:
    wrong, right = totals.sums["correct"].tolist()
    return unit_interval(0.5 + (right - wrong) / totals.rows / 2)


def mean_loss(totals: Totals) -> float:
    return max(float(totals.sums["loss"]) / totals.rows, 0.0)


def class_intervals(totals: Totals, classes: int) -> dict[str, Interval]:
    return {
        "accuracy": wilson(accuracy(totals), totals.rows),
        "loss": around_mean(totals, "loss", _loss_bound(classes)),
    }


def class_noise_limits(totals: Totals, classes: int) -> dict[str, float]:
    return {"accuracy": MOST_NOISE, "loss": positive_limit(mean_loss(totals), math.log(classes) / 3)}


def _loss_bound(classes: int) -> float:
    return 3.0 + classes.bit_length()
