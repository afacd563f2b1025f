"""Runs the real engine, and notes what the adversary of the job's privacy mode sees of the canaries' coordinates."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fedcore.aggregation.updates import delta_slot
from fedcore.api.errors import PluginError
from fedcore.api.job import Job
from fedcore.api.strategy import Aggregate, Local, Strategy
from fedcore.api.tensors import Bundle, Tensors
from fedcore.audit.canaries import BLOCK, SIGN
from fedcore.audit.staging import Cast
from fedcore.engine import messages as m
from fedcore.engine.client import Client
from fedcore.engine.effects import ClientEffect
from fedcore.engine.exchange import Script
from fedcore.engine.plan import Plan
from fedcore.engine.server import Server, first_state
from fedcore.engine.sums import Opened
from fedcore.secagg.manifest import Manifest
from fedcore.secagg.ring import Vector
from fedcore.simulation.federation import Federation
from fedcore.storage.runs import Traffic

ByRound = dict[int, Tensor]


@dataclass
class View:
    uploads: dict[str, ByRound] = field(default_factory=lambda: defaultdict(dict))
    """Unmasked: every client's under local noise, and the colluders' under distributed noise."""
    sums: ByRound = field(default_factory=dict)
    """As opened under distributed noise, and with the noise added under central noise."""
    steps: dict[str, dict[int, list[Tensor]]] = field(default_factory=lambda: defaultdict(dict))
    """Under local noise: each noisy gradient that a client's strategy is given."""


def sign_of(round: int) -> float:
    """Canaries push one way and then the other, so a sum with these signs keeps them and cancels repeated noise."""
    return 1.0 if round % 2 else -1.0


class Observer:
    """Changes nothing that is computed. Its one act is the server's choice of the sign that goes with the weights."""

    def __init__(self, strategy: Strategy) -> None:
        self.view = View()
        self.exposed: tuple[str, ...] = ()
        """The clients whose uploads the adversary can read."""
        self.gradients: list[Tensor] = []
        self.means: list[Tensor] = []
        self._strategy = _watched(strategy, self)

    def watch(self, job: Job, cast: Cast) -> View:
        plan = Plan(job.model_copy(update={"strategy": self._strategy}))
        if delta_slot(BLOCK) not in plan.updates.shapes:
            raise PluginError(job.strategy, "report", 'uploads no "delta", where an audit looks for its canaries.')
        self.view, self.exposed = View(), tuple(cast.population) if plan.noise == "local" else cast.colluders
        server, client = partial(_Server, self), partial(_Client, self)
        for _ in Federation(plan, cast.population, first_state(plan), {}, Traffic(), server, client).rounds():
            self.gradients, self.means = [], []
        return self.view


class _Server(Server):
    def __init__(self, observer: Observer, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._observer = observer

    def _invite(self, *arguments: Any) -> m.Invite:
        invite = super()._invite(*arguments)
        return replace(invite, model=invite.model | {SIGN: torch.tensor(sign_of(invite.tag.round))})

    def _take(self, task: m.Task, opened: Opened) -> Script[None]:
        observer, round, clip = self._observer, self.state.record.round, self.state.clip
        yield from super()._take(task, opened)
        if task == "update" and self._plan.noise == "distributed":
            observer.view.sums[round] = _block(opened.total.values)
        elif task == "update" and self._plan.noise == "central":
            assert clip is not None
            observer.view.sums[round] = observer.means[-1] / clip


class _Client(Client):
    def __init__(self, observer: Observer, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._observer = observer

    def receive(self, request: m.Request) -> list[ClientEffect]:
        if isinstance(request, m.Invite) and request.tag.sum == "update" and self._plan.noise == "local":
            self._observer.gradients = self._observer.view.steps[self._name].setdefault(request.tag.round, [])
        return super().receive(request)

    def _encode(self, tag: m.Tag, manifest: Manifest) -> Vector:
        vector = super()._encode(tag, manifest)
        if tag.sum == "update" and self._name in self._observer.exposed:
            self._observer.view.uploads[self._name][tag.round] = _block(manifest.grid.decode(vector.words()).values)
        return vector


def _watched(strategy: Strategy, observer: Observer) -> Strategy:
    kind: Any = type(strategy)

    def correct(self: Strategy, grads: Tensors, params: Tensors, local: Local) -> Any:
        observer.gradients.append(_flat(grads[BLOCK]))
        return kind.correct(self, grads, params, local)

    def update(self: Strategy, params: Tensors, state: Bundle, aggregate: Aggregate) -> Any:
        if BLOCK in aggregate.mean.get("delta", {}):
            observer.means.append(_flat(aggregate.mean["delta"][BLOCK]))
        return kind.update(self, params, state, aggregate)

    members = {"correct": correct, "update": update, "__module__": kind.__module__}
    watched: Strategy = type(kind)(kind.__name__, (kind,), members).model_construct(**dict(strategy))
    return watched


def _block(values: Mapping[str, Tensor]) -> Tensor:
    return _flat(values[delta_slot(BLOCK)])


def _flat(block: Tensor) -> Tensor:
    return block.detach().to(torch.float64, copy=True).ravel()
