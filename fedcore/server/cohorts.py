"""Which clients a round calls, and how long it waits for one that has gone."""

import random
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice

from fedcore.api.job import cohort_size
from fedcore.api.options import overrides
from fedcore.api.randomness import derive_seed
from fedcore.api.strategy import Pool
from fedcore.server.state import ServerState, Store
from fedcore.training import hooks
from fedcore.trusted.contract import Clause, Contract

GRACE_SECONDS = 30.0
"""How long a round waits for a client that has lost its connection, if it can do without."""
OPEN_GRACE_SECONDS = 10.0
"""The same in an open run, where leaving is usual."""

_SMALLEST_GROUP = 20


@dataclass(frozen=True)
class Draw:
    """One choice among sorted clients. It follows from the job's seed, the round, the attempt and `wave` alone."""

    contract: Contract
    state: ServerState
    wave: int = 0
    """Tells apart the choices that one attempt makes after its first."""

    def sample(self, clients: Sequence[str], size: int) -> list[str]:
        return sorted(self._random().sample(clients, size) if size < len(clients) else clients)

    def trainers(self, clients: Sequence[str], size: int, missed: Collection[str] = ()) -> list[str]:
        """Where each client trains in only some of the rounds, those with the most left go first.

        A retry then keeps those called in this round, who have paid for it already, and replaces those who `missed` it.
        """
        called, trained = set(self.state.progress.called), self.state.participation.trained
        if (limit := _limit(self.contract)) is None:
            return self._select(clients, size)
        selects = overrides(self.contract.job.strategy, "select")
        if not (called or missed or selects) and (fresh := self._fresh(clients, size)):
            return fresh
        able = [name for name in clients if name in called or trained.get(name, 0) < limit]
        if selects:
            return self._select(able, size)
        self._random().shuffle(able)
        able.sort(key=lambda name: (name in missed, name not in called, trained.get(name, 0)))
        return sorted(able[:size])

    def _fresh(self, clients: Sequence[str], size: int) -> list[str]:
        """So many who have never trained, or none if they are too rare to be found without reading every name."""
        trained = self.state.participation.trained
        tries = (2 * size + 20) * len(clients) // max(len(clients) - len(trained), 1)
        drawn = self._random().sample(clients, tries) if 2 * tries < len(clients) else []
        fresh = [name for name in drawn if name not in trained]
        return sorted(fresh[:size]) if len(fresh) >= size else []

    def _select(self, clients: Sequence[str], size: int) -> list[str]:
        contract, state = self.contract, self.state
        if not (clients and overrides(contract.job.strategy, "select")):
            return self.sample(clients, size)  # The same choice, in a time that does not grow with the population.
        pool = Pool(
            clients=tuple(clients),
            size=min(size, len(clients)),
            round=state.record.round,
            last_counted={name: state.participation.counted.get(name, 0) for name in clients},
            random=self._random(),
        )
        own = hooks.strategy_state(state.extra)
        chosen = hooks.select(contract.job.strategy, pool, own, 0 if self.wave else contract.smallest)
        return chosen[:size] if self.wave else chosen

    def _random(self) -> random.Random:
        place = self.state.record.round, self.state.progress.attempt, *[self.wave] * bool(self.wave)
        return random.Random(derive_seed(self.contract.job.seed, "cohort", *place))


def count_participation(contract: Contract, store: Store, names: Collection[str]) -> None:
    """Of each of these clients that the round has not called before."""
    called, trained = store.state.progress.called, store.state.participation.trained
    if _limit(contract) and (new := sorted(set(names) - set(called))):
        store.count(trained=trained | {name: trained.get(name, 0) + 1 for name in new})
        store.advance(called=(*called, *new))


def is_spent(contract: Contract, state: ServerState, clients: Iterable[str], engaged: Collection[str]) -> bool:
    """Whether too few clients may train again."""
    if not ((trained := state.participation.trained) and (limit := _limit(contract))):
        return False
    expelled = state.participation.expelled
    able = (trained.get(name, 0) < limit or name in engaged for name in clients if name not in expelled)
    return sum(islice(filter(None, able), contract.smallest)) < contract.smallest


def groups(
    contract: Contract, clause: Clause, state: ServerState, clients: Sequence[str]
) -> list[Sequence[str] | None]:
    """A sample, or else every client once, in cohorts of a workable size."""
    job = contract.job
    if contract.keeps_members:
        return [state.participation.members or clients]
    if clause.trains or (clause.query.optional and 0 < state.record.round < job.rounds):
        return [None]
    if job.cohort.open:
        return [()]
    count = max(len(clients) // max(cohort_size(job, len(clients)), _SMALLEST_GROUP), 1)
    return [clients[first::count] for first in range(count)]


def _limit(contract: Contract) -> int | None:
    """The most rounds that one client trains in, if that is not all of them."""
    clause = contract.training
    return clause.times if clause and clause.times < clause.rounds else None
