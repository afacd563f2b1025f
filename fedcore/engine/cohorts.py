"""Which clients a round calls."""

import random
from collections.abc import Collection, Sequence

from fedcore.aggregation import hooks
from fedcore.api.job import Job, smallest_sum
from fedcore.api.options import overrides
from fedcore.api.randomness import derive_seed
from fedcore.api.strategy import Pool
from fedcore.engine.state import ServerState

_SMALLEST_GROUP = 20


def sample(job: Job, clients: Sequence[str], state: ServerState) -> list[str]:
    """A fresh cohort of `cohort.size` from the sorted clients."""
    return sorted(_random(job, state).sample(clients, _size(job, clients)))


def select(job: Job, clients: Sequence[str], state: ServerState) -> list[str]:
    """The strategy's choice of who trains."""
    if not overrides(job.strategy, "select"):
        return sample(job, clients, state)  # The same choice, in a time that does not grow with the population.
    pool = Pool(
        clients=tuple(clients),
        size=_size(job, clients),
        round=state.record.round,
        last_counted={name: state.counted.get(name, 0) for name in clients},
        random=_random(job, state),
    )
    return hooks.select(job.strategy, pool, state.strategy, smallest_sum(job))


def in_turn(job: Job, clients: Sequence[str], state: ServerState, missed: Collection[str]) -> list[str]:
    """A cohort where each client has only `privacy.max_rounds` turns: those with the most left go first.

    A retry keeps those called in this round, who have paid for it already, and replaces those who `missed` it.
    """
    assert job.privacy is not None and job.privacy.max_rounds is not None
    called, turns = set(state.called), state.turns
    able = [name for name in clients if name in called or turns.get(name, 0) < job.privacy.max_rounds]
    if overrides(job.strategy, "select"):
        return select(job, able, state)
    _random(job, state).shuffle(able)
    able.sort(key=lambda name: (name in missed, name not in called, turns.get(name, 0)))
    return sorted(able[: job.cohort.size])


def groups(job: Job, clients: Sequence[str]) -> list[Sequence[str]]:
    """Every client, once, in cohorts of a workable size: for the statistics and for the final metrics."""
    count = max(len(clients) // max(job.cohort.size or len(clients), _SMALLEST_GROUP), 1)
    return [clients[first::count] for first in range(count)]


def _size(job: Job, clients: Sequence[str]) -> int:
    return min(job.cohort.size or len(clients), len(clients))


def _random(job: Job, state: ServerState) -> random.Random:
    return random.Random(derive_seed(job.seed, "cohort", state.record.round, state.attempt))
