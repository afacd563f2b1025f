"""Which clients a round calls."""

import random
from collections.abc import Collection, Mapping, Sequence

from fedcore.api.job import Job
from fedcore.api.randomness import derive_seed

_SMALLEST_GROUP = 20


def sample(job: Job, clients: Sequence[str], round: int, attempt: int) -> list[str]:
    """A fresh cohort of `cohort.size` from the sorted clients."""
    size = min(job.cohort.size or len(clients), len(clients))
    return sorted(random.Random(derive_seed(job.seed, "cohort", round, attempt)).sample(clients, size))


def in_turn(
    job: Job,
    clients: Sequence[str],
    round: int,
    attempt: int,
    turns: Mapping[str, int],
    called: Collection[str],
    missed: Collection[str],
) -> list[str]:
    """A cohort where each client has only `privacy.max_rounds` turns: those with the most left go first.

    A retry keeps those `called` in this round, who have paid for it already, and replaces those who `missed` it.
    """
    assert job.privacy is not None and job.privacy.max_rounds is not None
    called = set(called)
    able = [name for name in clients if name in called or turns.get(name, 0) < job.privacy.max_rounds]
    random.Random(derive_seed(job.seed, "cohort", round, attempt)).shuffle(able)
    able.sort(key=lambda name: (name in missed, name not in called, turns.get(name, 0)))
    return sorted(able[: job.cohort.size])


def groups(job: Job, clients: Sequence[str]) -> list[Sequence[str]]:
    """Every client, once, in cohorts of a workable size: for the statistics and for the final metrics."""
    count = max(len(clients) // max(job.cohort.size or len(clients), _SMALLEST_GROUP), 1)
    return [clients[first::count] for first in range(count)]
