"""Where a job has compression or blocks, a client keeps the last model that it got, and downloads what it lacks.

An invitation first names its model by a hash. A client that holds another says which, and gets the patches since.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

from torch import nn

from fedcore.api.job import Job
from fedcore.api.tensors import Tensors, outline, snapshot
from fedcore.codecs import patches
from fedcore.codecs.codec import fingerprint
from fedcore.training.weights import Weights
from fedcore.trusted import messages as m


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


def working_version(job: Job, model: nn.Module) -> Version:
    """The first model of a deployed client, from a fresh `model` that serves nothing else.

    With blocks the two share their trainable tensors, so the client has them only once.
    """
    weights = Weights.of(model)
    # An embedding with `max_norm` changes its own weights as it runs.
    restless = {
        layer.weight
        for layer in model.modules()
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None
    }
    lent = {name: param.data for name, param in weights.trainable.items() if job.blocks and param not in restless}
    own = snapshot({name: tensor for name, tensor in weights.shared.items() if name not in lent})
    return Version.of(lent | own, is_working=True)


def catch_up(job: Job, held: Version | None, invite: m.Invite) -> Version | None:
    """The model that an invitation is about, if that can be had from it and from the one held."""
    if held and held.is_working and (invite.model or invite.patches):
        return _overwrite(job, held, invite)
    if invite.model:
        return Version.of(invite.model)
    if held is None or held.digest == invite.digest:
        return held
    model = held.model
    try:
        for patch in invite.patches:
            model = patches.apply(model, patch, job.compression)
    except patches.BadPatch:
        return None
    return found if invite.patches and (found := Version.of(model)).digest == invite.digest else None


def _overwrite(job: Job, held: Version, invite: m.Invite) -> Version | None:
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
            patches.apply(held.model, patch, job.compression, in_place=True)
            patch.whole.clear()
    return replace(held) if is_whole or held.digest == invite.digest else None
