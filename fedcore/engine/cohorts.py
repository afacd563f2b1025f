"""Which clients a round calls, and how long it waits for one that has gone."""

import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from fedcore.aggregation import hooks
from fedcore.api.job import Job, cohort_size, smallest_sum
from fedcore.api.options import overrides
from fedcore.api.randomness import derive_seed
from fedcore.api.strategy import Pool
from fedcore.engine.plan import Plan
from fedcore.engine.state import ServerState

GRACE_SECONDS = 30.0
"""How long a round waits for a client that has lost its connection, if it can do without."""
OPEN_GRACE_SECONDS = 10.0
"""The same in an open run, where leaving is usual."""

_SMALLEST_GROUP = 20


@dataclass(frozen=True)
class Draw:
    """One choice among sorted clients. It follows from the job's seed, the round, the attempt and `wave` alone."""

    plan: Plan
    state: ServerState
    wave: int = 0
    """Tells apart the choices that one attempt makes after its first."""

    def sample(self, clients: Sequence[str], size: int) -> list[str]:
        return sorted(self._random().sample(clients, size) if size < len(clients) else clients)

    def trainers(self, clients: Sequence[str], size: int, missed: Collection[str] = ()) -> list[str]:
        """Where each client has only `privacy.max_rounds` turns, those with the most left go first.

        A retry then keeps those called in this round, who have paid for it already, and replaces those who `missed` it.
        """
        job, called, turns = self.plan.job, set(self.state.called), self.state.turns
        if not _counts_turns(self.plan):
            return self._select(clients, size)
        if not (called or missed or overrides(job.strategy, "select")) and (fresh := self._fresh(clients, size)):
            return fresh
        able = [name for name in clients if name in called or turns.get(name, 0) < self.plan.turns]
        if overrides(job.strategy, "select"):
            return self._select(able, size)
        self._random().shuffle(able)
        able.sort(key=lambda name: (name in missed, name not in called, turns.get(name, 0)))
        return sorted(able[:size])

    def _fresh(self, clients: Sequence[str], size: int) -> list[str]:
        """So many who have had no turn, or none if they are too rare to be found without reading every name."""
        turns = self.state.turns
        tries = (2 * size + 20) * len(clients) // max(len(clients) - len(turns), 1)
        drawn = self._random().sample(clients, tries) if 2 * tries < len(clients) else []
        fresh = [name for name in drawn if name not in turns]
        return sorted(fresh[:size]) if len(fresh) >= size else []

    def _select(self, clients: Sequence[str], size: int) -> list[str]:
        job, state = self.plan.job, self.state
        if not (clients and overrides(job.strategy, "select")):
            return self.sample(clients, size)  # The same choice, in a time that does not grow with the population.
        pool = Pool(
            clients=tuple(clients),
            size=min(size, len(clients)),
            round=state.record.round,
            last_counted={name: state.counted.get(name, 0) for name in clients},
            random=self._random(),
        )
        chosen = hooks.select(job.strategy, pool, state.strategy, 0 if self.wave else smallest_sum(job))
        return chosen[:size] if self.wave else chosen

    def _random(self) -> random.Random:
        place = self.state.record.round, self.state.attempt, *[self.wave] * bool(self.wave)
        return random.Random(derive_seed(self.plan.job.seed, "cohort", *place))


def with_turns(plan: Plan, state: ServerState, names: Collection[str]) -> ServerState:
    """Counts a turn for each of these clients that the round has not called before."""
    new = sorted(set(names) - set(state.called)) if _counts_turns(plan) else []
    turns = {name: state.turns.get(name, 0) + 1 for name in new}
    return replace(state, turns=state.turns | turns, called=(*state.called, *new)) if new else state


def groups(job: Job, clients: Sequence[str]) -> list[Sequence[str]]:
    """Every client, once, in cohorts of a workable size: for the statistics and for the final metrics."""
    count = max(len(clients) // max(cohort_size(job, len(clients)), _SMALLEST_GROUP), 1)
    return [clients[first::count] for first in range(count)]


def _counts_turns(plan: Plan) -> bool:
    return plan.turns < plan.job.rounds
