"""Does a query for some of the simulated clients, and adds up their results."""

import math
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from fedcore.api.options import overrides
from fedcore.api.queries import ClientQuery, LocalTraining, Query
from fedcore.api.simulation import Simulation
from fedcore.api.tensors import Tensors
from fedcore.api.turns import Result
from fedcore.simulation import faults
from fedcore.simulation.batching.batches import in_one_table
from fedcore.simulation.batching.stacks import Mapped
from fedcore.simulation.batching.trainer import Trainer
from fedcore.simulation.channels_last import allows_channels_last, channels_last
from fedcore.simulation.entropy import entropy_for
from fedcore.simulation.pooling import with_patients
from fedcore.simulation.population import Population
from fedcore.trusted.client.effects import Work
from fedcore.trusted.client.state import ClientState
from fedcore.trusted.examples import Examples, Split
from fedcore.trusted.messages import as_tensor
from fedcore.trusted.outcome import Outcome
from fedcore.trusted.stages.encoding import Encoding, as_floats
from fedcore.trusted.stages.stage import Sealed
from fedcore.trusted.stages.weight import Weight
from fedcore.trusted.updates import LOSS, delta_slot
from fedcore.trusted.work.updating import Stepped
from fedcore.trusted.work.worker import Worker
from fedcore.trusted.work.workspace import Workspace


@dataclass
class Partial:
    """What some clients add to a sum."""

    values: Tensors = field(default_factory=dict)
    weight: float = 0.0
    singles: Tensors = field(default_factory=dict)
    """In place of those, for a robust method: each client's upload."""
    failures: dict[str, str] = field(default_factory=dict)
    states: dict[str, ClientState] = field(default_factory=dict)
    """Those that change, if the sum is opened."""
    complaints: list[tuple[str, Exception]] = field(default_factory=list)

    def add(self, values: Mapping[str, Tensor], weight: float, factor: float = 1.0) -> None:
        for name, value in values.items():
            if name not in self.values:
                self.values[name] = torch.zeros(value.shape, dtype=torch.float64)
            self.values[name].add_(value, alpha=factor)
        self.weight += weight

    def merge(self, other: "Partial") -> None:
        self.add(other.values, other.weight)
        self.singles |= other.singles
        self.failures |= other.failures
        self.states |= other.states
        self.complaints += other.complaints


class Shard:
    """`batching` is how many clients take a step at once, if they can."""

    def __init__(
        self, workspace: Workspace, population: Population, faulty: set[str], batching: type[Mapped] | None
    ) -> None:
        self._workspace, self._job, self._population, self._faulty = workspace, workspace.job, population, faulty
        self._trainer = Trainer(workspace, batching) if batching else None
        self._rows = (
            in_one_table({n: data.train for n, data in population.items() if len(data.train)}) if batching else {}
        )
        largest = max((data.train for data in population.values()), key=len)
        may_differ = (workspace.job.simulation or Simulation()).batching and not batching
        self._reorders = may_differ and allows_channels_last(workspace, largest)
        remembers = overrides(workspace.job.strategy, "report") or overrides(workspace.job.strategy, "first_memory")
        self._needs_each = bool(remembers or faulty or workspace.job.aggregation.is_robust)

    def perform(self, work: Work, names: list[str], states: Mapping[str, ClientState]) -> Partial:
        """`work` is what all have in common. `states` has those of the clients that have any."""
        total = Partial()
        for name, stepped in self._left_over(work, names, states, total):
            state = states.get(name) or ClientState()
            own = replace(work, memory=state.memory, count=state.count)
            worker = Worker(self._workspace, name, self._population[name], stepped=stepped)
            outcome, errors = self._outcome(worker, own)
            total.complaints += [(name, error) for error in errors]
            if outcome.failure:
                total.failures[name] = outcome.failure
                continue
            if outcome.memory or outcome.count != state.count:
                total.states[name] = ClientState(memory=outcome.memory or state.memory, count=outcome.count)
            self._add(total, work, name, outcome)
        return total

    def _outcome(self, worker: Worker, work: Work) -> tuple[Outcome, list[Exception]]:
        errors: list[Exception] = []
        if self._reorders:
            with channels_last(self._workspace.model):
                outcome = worker.perform(work, entropy_for(self._job, worker.name, work), errors.append)
            if not errors:
                return outcome, errors
            errors.clear()
        outcome = worker.perform(work, entropy_for(self._job, worker.name, work), errors.append)
        # If this went well, the order was at fault: the trial covers neither the loss nor the metrics.
        self._reorders &= bool(errors)
        return outcome, errors

    def _left_over(
        self, work: Work, names: list[str], states: Mapping[str, ClientState], total: Partial
    ) -> Iterator[tuple[str, Stepped | None]]:
        """Adds to `total` what needs no work for each client, and gives the other clients with their steps, if taken.

        Whatever goes wrong for a group is done again for each of its clients, which finds whose fault it is.
        """
        clients = {name: self._rows[name] for name in names if name in self._rows}
        query = self._workspace.contract.clauses[work.query].query
        is_poolable = isinstance(query, Query) and not (isinstance(query, ClientQuery) or self._job.personal)
        if self._trainer and isinstance(query, LocalTraining):
            memories = {name: state.memory.strategy for name, state in states.items() if state.memory}
            for group in self._trainer.groups(clients):
                yield from self._train(work, {name: clients[name] for name in group}, memories, total)
        elif not (is_poolable and clients and self._only_adds(work) and self._pool(work, query.rows, clients, total)):
            clients = {}
        yield from ((name, None) for name in names if name not in clients)

    def _train(
        self, work: Work, clients: dict[str, Examples], memories: Mapping[str, dict[str, Tensors]], total: Partial
    ) -> Iterator[tuple[str, Stepped | None]]:
        assert self._trainer is not None
        group = None
        with torch.random.fork_rng(devices=[]), suppress(Exception):
            before = torch.get_rng_state()
            group = self._trainer.train(work, clients, memories)
            # A strategy's random draws must follow from each client's own seed.
            group = group if torch.equal(torch.get_rng_state(), before) else None
        if group is None:
            yield from ((name, None) for name in clients)
            return
        rows = group.rows
        if self._needs_each or not self._only_adds(work):
            trained = group.stack.trained()
            for place, (name, loss) in enumerate(zip(clients, group.losses.tolist(), strict=True)):
                result = Result(rows=len(clients[name]), loss=loss, steps=group.steps[place])
                stepped = Stepped({key: stack[place] for key, stack in trained.items()}, result)
                yield name, stepped if math.isfinite(loss) else None
            return
        values = {delta_slot(name): change for name, change in group.stack.weighted_change(rows).items()}
        values[LOSS] = rows @ group.losses
        if all(math.isfinite(value.sum()) for value in values.values()):
            total.add(values, float(rows.sum()))
        else:
            yield from ((name, None) for name in clients)

    def _only_adds(self, work: Work) -> bool:
        """Whether no stage has to see each client's result."""
        stages = self._workspace.contract.clauses[work.query].pipeline.stages
        return all(isinstance(stage, Weight | Encoding) for stage in stages)

    def _pool(self, work: Work, side: str, clients: Mapping[str, Examples], total: Partial) -> bool:
        """A sum over examples does not depend on whose they are."""
        parts = [self._population[name] for name in clients]
        rows = with_patients([part.test if side == "test" else part.train for part in parts])
        outcome = Worker(self._workspace, "", Split(rows, rows)).perform(work, os.urandom, lambda _: None)
        if not outcome.failure:
            total.add(outcome.values, len(clients))
        return not outcome.failure

    def _add(self, total: Partial, work: Work, name: str, outcome: Outcome) -> None:
        clause = self._workspace.contract.clauses[work.query]
        if clause.trains and name in self._faulty:
            outcome = faults.spoil(self._job, outcome, name, work.round)
        pipeline = clause.pipeline
        outcome = pipeline.encode(outcome, Sealed(payload=pipeline.payload))
        if pipeline.layout.floats:
            total.singles[name] = as_tensor(as_floats(outcome.values, pipeline.layout.encoding(1)).words())
        else:
            total.add(outcome.values, outcome.weight, factor=outcome.weight)
