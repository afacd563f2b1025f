"""The update pipeline: what a client uploads after training, and what the server makes of the sum."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch

from fedcore.aggregation import hooks
from fedcore.aggregation.layout import Layout, Shapes
from fedcore.aggregation.optimizers import local_for
from fedcore.aggregation.sketch import Sketch
from fedcore.aggregation.weights import Weights, widen
from fedcore.api.errors import FedcoreError, PluginError
from fedcore.api.job import Job
from fedcore.api.options import overrides
from fedcore.api.strategy import Aggregate, Local
from fedcore.api.tensors import Bundle, Tensors
from fedcore.secagg.grid import Sum, magnitude

LOSS = "loss"
HAS_LOSS = "has loss"
"""1 or 0, from an app that owns its loop and need not give one."""

SMALL_UPDATE = 512
"""Up to this many numbers go on the wide grid, whose extra bytes cost less than a sum to set a narrow one."""

SMALL_TENSOR = 32
"""Up to this many numbers are never compressed."""

_TRIED = ("init", "share", "first_memory", "correct", "update", "measure")


class NotFinite(FedcoreError):
    """Some tensor holds NaN or infinity."""


class MadeNotFinite(PluginError, NotFinite):
    """A hook made NaN or infinity out of finite numbers."""


@dataclass(frozen=True)
class Trained:
    """A client's model after its steps."""

    weights: Weights
    start: Tensors
    """The shared tensors as the server sent them."""
    local: Local
    loss: float | None


class Updates:
    """Building one tries the strategy on a zero update: that finds the shapes, and most mistakes.

    The trial takes several times the model's memory. A client leaves it to the server, unless it needs the shapes.
    """

    def __init__(self, job: Job, weights: Weights, personal: Collection[str] = (), for_client: bool = False) -> None:
        self._strategy, is_stale = job.strategy, job.cohort.asynchronous
        self._trainable = [name for name in weights.trainable if name not in personal]
        # Under DP a buffer may not depend on the data, so there is nothing to average. The loss would be a release.
        self._buffers = [] if job.privacy else [name for name in weights.buffers if name not in personal]
        self._losses = [] if job.privacy else [LOSS, HAS_LOSS] if overrides(job.app, "fit") else [LOSS]

        params = self.params(weights.trainable)
        self.has_report = overrides(job.strategy, "report")
        if self.has_report or (not for_client and any(overrides(job.strategy, hook) for hook in _TRIED)):
            upload = _try_strategy(job, params)
        else:
            upload = {"delta": params}
            _require_sound(job, reports=False, remembers=bool(hooks.first_memory(job.strategy, dict(params))))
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
            return Layout(counts=self.shapes | loss)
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


def _try_strategy(job: Job, params: Tensors) -> Bundle:
    """Returns what it uploads."""
    zeros = {name: torch.zeros_like(param) for name, param in params.items()}
    model = {"params": params}
    with hooks.unchanged(job.strategy, "init", model):
        state = hooks.init(job.strategy, dict(params))
    with hooks.unchanged(job.strategy, "share", state):
        shared = hooks.share(job.strategy, state)
    with hooks.unchanged(job.strategy, "first_memory", model):
        memory = hooks.first_memory(job.strategy, dict(params))
    local = local_for(job, 1, params, shared, memory)
    with hooks.unchanged(job.strategy, "correct", model, shared, memory):
        hooks.correct(job.strategy, zeros, params, local)
    with hooks.unchanged(job.strategy, "report", model, shared, memory):
        upload, kept = hooks.report(job.strategy, zeros, local)
    if not overrides(job.strategy, "update"):
        if "delta" not in upload:
            raise PluginError(job.strategy, "report", 'uploads no "delta". Add it, or define `update`.')
        hooks.like(job.strategy, "report", upload["delta"], params)
    _require_sound(job, reports=overrides(job.strategy, "report"), remembers=bool(memory or kept))
    mean = {group: widen(part) for group, part in upload.items()}
    aggregate = Aggregate(mean=mean, weight=1.0, clients=1, population=1, round=1)
    with hooks.unchanged(job.strategy, "update", model, state):
        hooks.update(job.strategy, params, state, aggregate)
    with hooks.unchanged(job.strategy, "measure", model, state):
        hooks.measure(job.strategy, params, state, aggregate)
    return upload


def _require_sound(job: Job, reports: bool, remembers: bool) -> None:
    if job.task != "train":
        return
    if job.aggregation.is_robust and remembers:
        problem = f"a client's memory assumes that the server takes the mean, and not {job.aggregation.method}"
        cure = 'Use a strategy such as fedavg or fedadam, or set aggregation.method = "secure".'
        raise PluginError(job.strategy, "report", f"{problem}.\n{cure}")
    if job.cohort.asynchronous and remembers:
        problem = "a client's memory assumes that its upload counted whole, and a stale one is discounted"
        cure = "Use a strategy such as fedbuff or fedadam, or set cohort.asynchronous = false."
        raise PluginError(job.strategy, "report", f"{problem}.\n{cure}")
    if job.privacy is None:
        return
    cure = 'Use a strategy such as fedavg or fedadam, or set privacy.unit = "record" and privacy.noise = "local".'
    if job.privacy.is_pooled_gradient and (reports or remembers):
        problem = "with distributed noise a client sends only its clipped gradients, so it can report and keep nothing"
        raise PluginError(job.strategy, "report", f"{problem}.\n{cure}")
    if job.privacy.unit == "client" and remembers:
        problem = "a client's memory assumes that its upload arrived whole, and client-level DP clips it"
        raise PluginError(job.strategy, "report", f"{problem}.\n{cure}")


def require_finite(tensors: Tensors, source: str = "") -> None:
    for name, tensor in tensors.items():
        if tensor.is_floating_point() and not math.isfinite(magnitude(tensor)):
            raise NotFinite(f'{source}"{name}" holds NaN or infinity')


def require_finite_from(plugin: object, hook: str, tensors: Tensors) -> None:
    try:
        require_finite(tensors)
    except NotFinite as error:
        raise MadeNotFinite(plugin, hook, f"{error}. Look for a division by zero.") from None


def _flatten(upload: Bundle) -> Tensors:
    return {_slot(group, name): tensor for group, part in upload.items() for name, tensor in part.items()}


def _slot(group: str, name: str) -> str:
    return f"{group!r}/{name}"


def _buffer(name: str) -> str:
    return f"buffer/{name}"
