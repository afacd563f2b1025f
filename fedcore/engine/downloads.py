"""Where a job has compression or blocks, a client keeps the last model that it got, and downloads what it lacks.

An invitation first names its model by a hash. A client that holds another says which, and gets the patches since.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

from torch import nn

from fedcore.aggregation import patches
from fedcore.aggregation.weights import outline, snapshot, widen
from fedcore.api.tensors import Tensors
from fedcore.engine import messages as m
from fedcore.engine.codec import fingerprint
from fedcore.engine.plan import Plan
from fedcore.engine.state import ServerState

_LONGEST_CHAIN = 1000


@dataclass
class Version:
    """A model with its hash."""

    digest: bytes
    model: Tensors
    is_working: bool = False
    """The next version is written into these very tensors. Those of any other are never changed."""

    @classmethod
    def of(cls, model: Tensors, is_working: bool = False) -> "Version":
        return cls(fingerprint({"model": model}), model, is_working)

    @contextmanager
    def overwritten(self) -> Iterator[None]:
        """However the writing ends, the hash is then true."""
        try:
            yield
        finally:
            self.digest = fingerprint({"model": self.model})


def working_version(plan: Plan) -> Version | None:
    """The first model of a deployed client, from a fresh plan that serves nothing else.

    With blocks, it and `plan.model` share their trainable tensors, so the client has them only once.
    """
    if not plan.keeps_model:
        return None
    weights = plan.weights
    # An embedding with `max_norm` changes its own weights as it runs.
    restless = {
        layer.weight
        for layer in plan.model.modules()
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None
    }
    lent = {name: param.data for name, param in weights.trainable.items() if plan.blocks and param not in restless}
    own = snapshot({name: tensor for name, tensor in weights.shared.items() if name not in lent})
    return Version.of(lent | own, is_working=True)


class Downloads:
    """The server's side. It saves nothing, so after a restart a client that is behind gets the whole model."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._latest: Version | None = None
        self._log: list[tuple[bytes, patches.Patch, bytes]] = []
        """The latest patches, between the hashes that each leads from and to. Together they are less than a model."""

    def digest(self, model: Tensors) -> bytes:
        """Empty where clients keep no model."""
        if not self._plan.keeps_model:
            return b""
        if self._latest is None or self._latest.model is not model:
            self._latest = Version.of(model)
        return self._latest.digest

    def publish(self, before: Tensors, state: ServerState) -> ServerState:
        """Rounds a new model to one that a patch can reach. What that leaves out is kept for the next patch."""
        if not self._plan.keeps_model:
            return state
        options, base = self._plan.job.compression, self.digest(before)
        patch = patches.make(before, state.model, self._plan.updates.large, options)
        model = patches.apply(before, patch, options)
        if self._plan.blocks:
            # Every chain ends at the latest model, so a client that is far behind needs only a tensor's last value.
            self._log = [(start, earlier.without(patch.whole), end) for start, earlier, end in self._log]
        self._log.append((base, patch, self.digest(model)))
        del self._log[:-_LONGEST_CHAIN]
        while sum(each.size for _, each, _ in self._log) > sum(tensor.nbytes for tensor in model.values()):
            del self._log[0]
        unsent = widen({name: state.model[name] - model[name] for name in patch.coded})
        return replace(state, model=model, unsent=unsent)

    def fill_in(self, invite: m.Invite, lacks: m.Lacks) -> m.Invite:
        """With the patches that lead from the client's model, or else with the whole model."""
        chain: list[patches.Patch] = []
        at = lacks.held
        for base, patch, result in self._log:
            if base == at != invite.digest:
                chain.append(patch)
                at = result
        return replace(invite, model={}, patches=tuple(chain)) if chain and at == invite.digest else invite


def announce(request: m.Request) -> m.Request:
    """A request as it is first sent."""
    return replace(request, model={}) if isinstance(request, m.Invite) and request.digest else request


def catch_up(plan: Plan, held: Version | None, invite: m.Invite) -> Version | None:
    """On a client: the model that an invitation is about, if that can be had from it and from the one held."""
    if held and held.is_working and (invite.model or invite.patches):
        return _overwrite(plan, held, invite)
    if invite.model:
        return Version.of(invite.model)
    if held is None or held.digest == invite.digest:
        return held
    model = held.model
    try:
        for patch in invite.patches:
            model = patches.apply(model, patch, plan.job.compression)
    except patches.BadPatch:
        return None
    return found if invite.patches and (found := Version.of(model)).digest == invite.digest else None


def _overwrite(plan: Plan, held: Version, invite: m.Invite) -> Version | None:
    """Takes the tensors out of the invitation, which its driver holds for as long as the client trains."""
    if invite.model and outline(invite.model) != outline(held.model):
        return Version.of(invite.model)  # The client will say that it has another model.
    if not invite.model and held.digest == invite.digest:
        return held
    is_whole = bool(invite.model)
    with held.overwritten(), suppress(patches.BadPatch):
        for name in list(invite.model):
            held.model[name].copy_(invite.model.pop(name))
        for patch in () if is_whole else invite.patches:
            patches.apply(held.model, patch, plan.job.compression, in_place=True)
            patch.whole.clear()
    return replace(held) if is_whole or held.digest == invite.digest else None
