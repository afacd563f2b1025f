"""What a client app says of its inputs and targets, for algorithms that work on them directly."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Feature:
    """One column of the inputs: a number, or the index of one of `values`. A missing cell is NaN."""

    range: tuple[float, float] | None = None
    """The agreed lowest and highest number, if the job gives them."""
    values: tuple[str, ...] | None = None


@dataclass(frozen=True, kw_only=True)
class Target:
    """What is predicted. Its kind settles what a target holds, and what outputs the client app can score.

    | Kind | A target | An output |
    |---|---|---|
    | binary | 0 or 1 | The log odds of 1 |
    | multiclass | The class's index | A logit for each class |
    | regression | The number | The prediction, and then the label's mean and deviation |
    | count | The count, and the exposure or 1 | The log of the rate |
    | survival | 1 for an event, and the time | The risk score, each interval's log hazard, and each one's end |
    """

    kind: Literal["binary", "multiclass", "regression", "count", "survival"]
    columns: Mapping[str, Feature]
    """The label, and then any time or exposure, by name."""
