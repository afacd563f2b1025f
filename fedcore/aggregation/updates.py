"""The update pipeline: what a client uploads after training, and what the server makes of the sum."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch

from fedcore.aggregation import hooks
from fedcore.aggregation.finiteness import NotFinite, require_finite, require_finite_from
from fedcore.aggregation.layout import Layout, Shapes
from fedcore.aggregation.sketch import Sketch
from fedcore.aggregation.trial import upload_of
from fedcore.aggregation.weights import Weights, widen
from fedcore.api.errors import PluginError
from fedcore.api.job import Job
from fedcore.api.options import overrides
from fedcore.api.strategy import Aggregate, Local
from fedcore.api.tensors import Bundle, Tensors
from fedcore.secagg.grid import Sum

LOSS = "loss"
HAS_LOSS = "has loss"
"""1 or 0, from an app that owns its loop and need not give one."""

SMALL_UPDATE = 512
"""Up to this many numbers go on the wide grid, whose extra bytes cost less than a sum to set a narrow one."""

SMALL_TENSOR = 32
"""Up to this many numbers are never compressed."""


@dataclass(frozen=True)
class Trained:
    """A client's model after its steps."""

    weights: Weights
    start: Tensors
    """The shared tensors as the server sent them."""
    local: Local
    loss: float | None


class Updates:
    """A client calls `report` and `compress`, and the server `mean` and `apply`. Building one tries the strategy."""

    def __init__(self, job: Job, weights: Weights, personal: Collection[str] = (), for_client: bool = False) -> None:
        self._strategy, is_stale = job.strategy, job.cohort.asynchronous
        self._trainable = [name for name in weights.trainable if name not in personal]
        # Under DP a buffer may not depend on the data, so there is nothing to average. The loss would be a release.
        self._buffers = [] if job.privacy else [name for name in weights.buffers if name not in personal]
        self._losses = [] if job.privacy else [LOSS, HAS_LOSS] if overrides(job.app, "fit") else [LOSS]

        params = self.params(weights.trainable)
        self.has_report = overrides(job.strategy, "report")
        upload = upload_of(job, params, for_client)
        self._template = {group: widen({n: t.to("meta") for n, t in part.items()}) for group, part in upload.items()}

        self._outright = {name for name in self._buffers if is_stale and name.endswith(("running_mean", "running_var"))}
        """These travel as they are. Changes to an old model, added to a new one, could make a variance negative."""
        for staleness in range(1, job.cohort.max_staleness + 1) if is_stale else ():
            hooks.discount(job.strategy, staleness)

        self.large = {name for name, param in params.items() if param.numel() > SMALL_TENSOR}
        shapes = {slot: tuple(tensor.shape) for slot, tensor in _flatten(upload).items()}
        owners = {
            _slot(group, name): name
            for group, part in upload.items()
            for name, tensor in part.items()
            if name in params and tensor.shape == params[name].shape
        }
        large = {slot: shapes[slot] for slot, name in owners.items() if name in self.large}
        self.sketch = Sketch(large, job.compression.rank if job.compression else None)
        parts = {slot: self.sketch.parts(slot, shape) for slot, shape in shapes.items()}
        self.owners = {part: name for slot, name in owners.items() for part in parts[slot]}
        """For each slot that holds a number for each weight of a trainable tensor, or a sketch of that: its name."""
        self.shapes = {part: shape for each in parts.values() for part, shape in each.items()}
        self.shapes |= {_buffer(name): tuple(weights.buffers[name].shape) for name in self._buffers}
        self.layout = self._lay_out(job)

    def _lay_out(self, job: Job) -> Layout:
        loss: Shapes = dict.fromkeys(self._losses, ())
        if job.aggregation.is_robust:
            # They travel as floats: a faulty client could make a shared grid too coarse for everyone else.
            return Layout(floats=self.shapes | loss)
        if sum(map(math.prod, self.shapes.values())) <= SMALL_UPDATE and not (job.blocks or job.compression):
            return Layout(wide=self.shapes | loss)
        if not (job.compression and job.compression.bits):
            return Layout(wide=loss, scaled=self.shapes)
        packed = frozenset(slot for slot, name in self.owners.items() if name in self.large)
        return Layout(wide=loss, scaled=self.shapes, packed=packed, bits=job.compression.bits)

    def params(self, model: Tensors) -> Tensors:
        """The part of a model that the strategy sees."""
        return widen({name: model[name] for name in self._trainable})

    def report(self, trained: Trained) -> tuple[Tensors, Bundle]:
        """On a client: the values for the sum, and the strategy's next memory."""
        start = trained.local.start
        delta = widen({name: trained.weights.trainable[name] for name in start})
        delta = {name: now - start[name] for name, now in delta.items()}
        require_finite(delta)
        upload, memory = hooks.report(self._strategy, delta, trained.local)
        values = widen(_flatten(upload))
        if self.has_report:
            values = hooks.like(self._strategy, "report", values, _flatten(self._template))
            require_finite_from(self._strategy, "report", values | _flatten(memory))
        for name, now in widen({name: trained.weights.buffers[name] for name in self._buffers}).items():
            # An attention mask holds −∞, and −∞ − −∞ is NaN.
            change = torch.where(now == trained.start[name], 0.0, now - trained.start[name])
            values[_buffer(name)] = now.clone() if name in self._outright else change
        losses = {LOSS: trained.loss or 0.0, HAS_LOSS: trained.loss is not None}
        values |= {name: torch.tensor(losses[name], dtype=torch.float64) for name in self._losses}
        require_finite(values)
        return values, memory

    def compress(self, values: Tensors, residual: Tensors, bases: Tensors) -> tuple[Tensors, Tensors]:
        """On a client: what to send of its values and of what it has left out before, and what it now leaves out."""
        due = {slot: value + residual[slot] if slot in residual else value for slot, value in values.items()}
        sent = self.sketch.project(due, bases)
        shown = self.sketch.expand(sent, bases)
        untouched = {slot: value for slot, value in residual.items() if slot not in due}
        return sent, untouched | {slot: value - shown[slot] for slot, value in due.items() if slot not in sent}

    def mean(self, total: Sum, bases: Tensors, shares: Mapping[str, float] | None = None) -> Bundle:
        """On the server. `shares` has, for each tensor that anyone trained, the part of the cohort that did."""
        means = {}
        for slot, tensor in _flatten(self._template).items():
            for part in self.sketch.parts(slot, tuple(tensor.shape)):
                if shares is None:
                    means[part] = total.mean(part, tensor.dtype)
                elif share := shares.get(self.owners[part]):
                    means[part] = total.mean(part, tensor.dtype) / share
        means = self.sketch.expand(means, bases)
        return {
            group: {
                name: means[slot] if (slot := _slot(group, name)) in means else torch.zeros_like(tensor, device="cpu")
                for name, tensor in part.items()
            }
            for group, part in self._template.items()
        }

    def apply(
        self, model: Tensors, state: Bundle, total: Sum, aggregate: Aggregate
    ) -> tuple[Tensors, Bundle, dict[str, float]]:
        """On the server: the next model, with every dtype kept, and the strategy's next state and measures."""
        moved, state = hooks.update(self._strategy, self.params(model), state, aggregate)
        moved = {name: tensor.detach().to(model[name].dtype) for name, tensor in moved.items()}
        try:
            require_finite(moved)
        except NotFinite as error:
            cure = "Lower the learning rate, or look for a division by zero."
            raise PluginError(self._strategy, "update", f"{error}. {cure}") from None
        for name in self._buffers:
            base = 0.0 if name in self._outright else model[name]
            moved[name] = (base + total.values[_buffer(name)] / total.weight).to(model[name].dtype)
        return model | moved, state, hooks.measure(self._strategy, self.params(moved), state, aggregate)


def mean_loss(total: Sum) -> float | None:
    weight = float(total.values[HAS_LOSS]) if HAS_LOSS in total.values else total.weight
    return float(total.values[LOSS]) / weight if LOSS in total.values and weight > 0 else None


def delta_slot(name: str) -> str:
    """Where a trainable tensor's change goes in the sum, for a strategy that has no `report` of its own."""
    return _slot("delta", name)


def _flatten(upload: Bundle) -> Tensors:
    return {_slot(group, name): tensor for group, part in upload.items() for name, tensor in part.items()}


def _slot(group: str, name: str) -> str:
    return f"{group!r}/{name}"


def _buffer(name: str) -> str:
    return f"buffer/{name}"
