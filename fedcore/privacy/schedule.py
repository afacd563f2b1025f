"""A client's steps in a round. Under local noise they follow from the job and a noisy count, never the true one."""

import math
from dataclasses import dataclass
from typing import Self

from fedcore.api.sections import Train
from fedcore.privacy.budget import Budget

SAMPLE_RATE = 0.25
LARGEST_DEFAULT_BATCH = 256


@dataclass(frozen=True)
class Schedule:
    batch_size: float
    """The expected one, and the denominator."""
    rate: float
    steps: int
    sigma: float

    @classmethod
    def of(cls, train: Train, budget: Budget, count: float) -> Self:
        batch_size = min(train.batch_size or min(SAMPLE_RATE * count, LARGEST_DEFAULT_BATCH), count)
        rate, steps = batch_size / count, count_steps(train, count, batch_size)
        return cls(batch_size, rate, steps, budget.sigma(budget.update, rate=rate, steps=steps))


def large_sample(train: Train) -> int:
    """A sample's size is random. This is one to leave room for, and follows from the job alone."""
    return 2 * (train.batch_size or LARGEST_DEFAULT_BATCH)


def weight_of(noisy_count: float, budget: Budget) -> float:
    """A count within its own noise says only that the client is small, and dividing by less would blow up."""
    return float(math.ceil(max(noisy_count, budget.sigma(budget.count), 1.0)))


def count_steps(train: Train, rows: float, batch_size: float) -> int:
    # The margin keeps a quotient such as 4.000000000000001 from becoming five steps.
    return train.steps or (train.epochs or 1) * math.ceil(rows / batch_size - 1e-9)
