"""Where a job has compression or blocks, a client keeps the last model that it got, and downloads what it lacks.

An invitation first names its model by a hash. A client that holds another says which, and gets the patches since.
"""

from dataclasses import dataclass, replace

from fedcore.aggregation import patches
from fedcore.aggregation.weights import outline, widen
from fedcore.api.tensors import Tensors
from fedcore.engine import messages as m
from fedcore.engine.codec import fingerprint
from fedcore.engine.plan import Plan
from fedcore.engine.state import ServerState


@dataclass(frozen=True)
class Version:
    """A model with its hash. Its tensors are never changed."""

    digest: bytes
    model: Tensors

    @classmethod
    def of(cls, model: Tensors) -> "Version":
        return cls(fingerprint({"model": model}), model)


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
        self._log.append((base, patch, self.digest(model)))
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
    if invite.model:
        return Version.of(invite.model)
    if held is None or held.digest == invite.digest:
        return held
    model = held.model
    try:
        for patch in invite.patches:
            if outline(model := patches.apply(model, patch, plan.job.compression)) != outline(held.model):
                return None
    except patches.BadPatch:
        return None
    return found if invite.patches and (found := Version.of(model)).digest == invite.digest else None
