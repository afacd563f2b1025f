"""Does a task for some of the simulated clients, and adds up their results."""

import math
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from fedcore.aggregation import robust
from fedcore.aggregation.updates import LOSS, delta_slot
from fedcore.api.options import overrides
from fedcore.api.simulation import Simulation
from fedcore.api.tensors import Tensors
from fedcore.api.turns import Result
from fedcore.engine.effects import Work
from fedcore.engine.messages import as_tensor
from fedcore.engine.plan import Plan
from fedcore.engine.state import ClientState, Outcome
from fedcore.simulation import faults
from fedcore.simulation.entropy import entropy_for
from fedcore.simulation.pooling import with_patients
from fedcore.simulation.population import Population
from fedcore.training.batching.batches import in_one_table
from fedcore.training.batching.stacks import Mapped
from fedcore.training.batching.trainer import Trainer
from fedcore.training.channels_last import allows_channels_last, channels_last
from fedcore.training.examples import Examples, Split
from fedcore.training.updating import Stepped
from fedcore.training.worker import Worker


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

    def __init__(self, plan: Plan, population: Population, faulty: set[str], batching: type[Mapped] | None) -> None:
        self._plan, self._job, self._population, self._faulty = plan, plan.job, population, faulty
        self._trainer = Trainer(plan, batching) if batching else None
        self._rows = (
            in_one_table({n: data.train for n, data in population.items() if len(data.train)}) if batching else {}
        )
        largest = max((data.train for data in population.values()), key=len)
        may_differ = (plan.job.simulation or Simulation()).batching and not batching
        self._reorders = may_differ and allows_channels_last(plan, largest)
        remembers = overrides(plan.job.strategy, "report") or overrides(plan.job.strategy, "first_memory")
        self._needs_each = bool(remembers or plan.job.privacy or plan.is_robust("update") or faulty)

    def perform(self, work: Work, names: list[str], states: Mapping[str, ClientState]) -> Partial:
        """`work` is what all have in common. `states` has those of the clients that have any."""
        total = Partial()
        for name, stepped in self._left_over(work, names, states, total):
            state = states.get(name) or ClientState()
            own = replace(work, memory=state.memory, count=state.count)
            worker = Worker(self._plan, name, self._population[name], stepped=stepped)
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
            with channels_last(self._plan.model):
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
        if self._trainer and work.task == "update":
            memories = {name: state.memory.strategy for name, state in states.items() if state.memory}
            for group in self._trainer.groups(clients):
                yield from self._train(work, {name: clients[name] for name in group}, memories, total)
        elif self._job.privacy or self._job.personal or not (clients and self._survey(work, clients, total)):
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
        if self._needs_each:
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

    def _survey(self, work: Work, clients: Mapping[str, Examples], total: Partial) -> bool:
        """A sum over examples does not depend on whose they are."""
        parts = [self._population[name] for name in clients]
        rows = with_patients([part.test if work.task == self._plan.closing else part.train for part in parts])
        outcome = Worker(self._plan, "", Split(rows, rows)).perform(work, os.urandom, lambda _: None)
        if not outcome.failure:
            total.add(outcome.values, len(clients))
        return not outcome.failure

    def _add(self, total: Partial, work: Work, name: str, outcome: Outcome) -> None:
        if work.task == "update" and name in self._faulty:
            outcome = faults.spoil(self._job, outcome, name, work.round)
        if self._plan.is_robust(work.task):
            vector = robust.pack(outcome.values, self._plan.layout(work.task).grid(1))
            total.singles[name] = as_tensor(vector.words())
        elif noisy := self._plan.noisy.get(work.task):
            total.add(noisy.to_grid(outcome.values), 1.0)
        else:
            total.add(outcome.values, outcome.weight, factor=outcome.weight)
