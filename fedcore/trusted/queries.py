"""Derives a job's queries, and how often each may be asked. It builds no model and reads no data."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

from fedcore.api.algorithm import Algorithm
from fedcore.api.algorithms import algorithms_of
from fedcore.api.errors import InputError, PluginError, blame
from fedcore.api.job import Job, most_participations
from fedcore.api.queries import BaseQuery, ClientQuery, Gradients, LocalTraining, Query, TrainingQuery
from fedcore.trusted.messages import QUERY_NAME, SCALE
from fedcore.trusted.privacy.budget import COUNT, COUNT_SHARE, Budget, Demand

MOST_QUERIES = 64


@dataclass(frozen=True)
class Declared:
    """A query, with the algorithm that asks it."""

    name: str
    query: BaseQuery
    algorithm: Algorithm
    rounds: int
    """The job's."""
    times: int
    """The most that one client answers it."""

    @property
    def trains(self) -> bool:
        return isinstance(self.query, TrainingQuery)

    @property
    def is_step(self) -> bool:
        """Whether it is one of the steps that a run repeats, and neither comes before them nor only measures."""
        return self.trains or not (self.query.first or self.query.optional or self.rounds == 1)

    def is_due(self, round: int) -> bool:
        """Round 0 comes before the first."""
        if self.query.first or not round:
            return self.query.first and not round
        return round == self.rounds or (round < self.rounds and round % self.query.every == 0)

    def is_used_up(self, count: int) -> bool:
        """After so many answers. Without a limit of its own it needs no count: no round is answered twice."""
        return self.times <= count and self.times < _due(self.query, self.rounds, self.rounds)

    def asked_by(self, round: int) -> int:
        """The most that one client can have answered it by the end of a round."""
        return min(_due(self.query, round, self.rounds), self.times)


def declared(job: Job, algorithms: tuple[Algorithm, ...] | None = None) -> dict[str, Declared]:
    """In the order in which a round asks them. Raises `InputError` if the job cannot have them."""
    found: dict[str, Declared] = {}
    for algorithm in algorithms or algorithms_of(job):
        with blame(algorithm, "queries"):
            if not isinstance(queries := algorithm.queries(), Mapping):
                raise PluginError(algorithm, "queries", f"returned {type(queries).__name__}. Return a dict by name.")
            for name, query in queries.items():
                if problem := _problem(job, algorithm, name, query, found):
                    raise PluginError(algorithm, "queries", f"{name!r} {problem}")
                limit = most_participations(job) if isinstance(query, TrainingQuery) else job.rounds
                times = min(query.times or limit, limit, _due(query, job.rounds, job.rounds))
                found[name] = Declared(name, query, algorithm, job.rounds, times)
        if not any(not (each.query.first or each.query.optional) for each in found.values()):
            raise PluginError(
                algorithm, "queries", "has nothing to ask. Declare a query that is not first or optional."
            )
    return found


def budget_of(job: Job, queries: dict[str, Declared]) -> Budget | None:
    if job.privacy is None:
        return None
    demands = {name: Demand(each.query.rows, each.times, each.query.share) for name, each in queries.items()}
    budget = Budget.divide(job.privacy, demands)
    for name, cost in budget.costs.items():
        if not cost.train + cost.test > 0:
            cure = f"Lower the other shares: local noise also takes {COUNT_SHARE} for a count."
            raise PluginError(queries[name].algorithm, "queries", f"leaves no budget for {name!r}. {cure}")
    return budget


def _due(query: BaseQuery, round: int, last: int) -> int:
    """In how many rounds up to this one it may be asked."""
    return 1 if query.first else round // query.every + (round == last and round % query.every > 0)


def _problem(job: Job, algorithm: Algorithm, name: str, query: object, earlier: dict[str, Declared]) -> str | None:
    if not isinstance(query, Query | LocalTraining | Gradients):
        return "is no Query, ClientQuery or LocalTraining."
    if isinstance(query, Query) and not (isinstance(query.sums, Mapping) and (query.of is None or callable(query.of))):
        return "needs a function, and a dict of sums by name."
    if not re.fullmatch(QUERY_NAME, name) or name in (SCALE, COUNT):
        return f'cannot be a name. Use up to 64 letters, digits and underscores, other than "{SCALE}" and "{COUNT}".'
    if name in earlier:
        return f"is also a query of {type(earlier[name].algorithm).__name__}. Rename that one."
    if len(earlier) >= MOST_QUERIES:
        return f"is past the {MOST_QUERIES} queries that a job may have. Ask one several times instead."
    counts = query.every, 1 if query.times is None else query.times
    if not all(type(count) is int and count >= 1 for count in counts):
        return "needs whole numbers from 1 for `times` and `every`."
    if query.rows not in ("train", "test") or not (query.share is None or 0 < query.share < math.inf):
        return 'needs rows = "train" or "test", and a positive share.'
    if isinstance(query, TrainingQuery):
        if not algorithm.trains_network or any(each.trains for each in earlier.values()):
            return "trains the client app's network. Set trains_network = True, and declare one such query."
        if query.first or query.optional or query.rows != "train":
            return "trains, so it cannot be first or optional, nor read the test rows."
    _require_sound(job, algorithm, query)
    return None


def _require_sound(job: Job, algorithm: Algorithm, query: BaseQuery) -> None:
    name, privacy = type(algorithm).__name__, job.privacy
    if isinstance(query, ClientQuery) and privacy and privacy.unit == "record":
        raise InputError(
            f"privacy.unit: {name} asks for one value of a whole client, in which no record's part is bounded.\n"
            'Set unit = "client", or use an algorithm that sums over examples.'
        )
    one_step = privacy is not None and privacy.allows_no_local_step
    if isinstance(query, TrainingQuery) and isinstance(query, Gradients) != one_step:
        raise InputError(
            f"privacy.noise: {name} trains on the clients, where a later step could cancel a share of the noise.\n"
            'Set noise = "local".'
        )
