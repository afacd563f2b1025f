"""Which clients a round calls."""

import random
from collections.abc import Sequence

from fedcore.api.job import Job
from fedcore.api.randomness import derive_seed

_SMALLEST_GROUP = 20


def sample(job: Job, clients: Sequence[str], round: int, attempt: int) -> list[str]:
    """A fresh cohort of `cohort.size` from the sorted clients."""
    size = min(job.cohort.size or len(clients), len(clients))
    return sorted(random.Random(derive_seed(job.seed, "cohort", round, attempt)).sample(clients, size))


def groups(job: Job, clients: Sequence[str]) -> list[Sequence[str]]:
    """Every client, once, in cohorts of a workable size: for the statistics and for the final metrics."""
    count = max(len(clients) // max(job.cohort.size or len(clients), _SMALLEST_GROUP), 1)
    return [clients[first::count] for first in range(count)]
