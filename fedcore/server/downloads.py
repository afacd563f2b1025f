"""What the server sends a client that keeps its last model: the patches since, or else the whole model."""

from dataclasses import replace

from fedcore.api.tensors import Tensors, widen
from fedcore.codecs import patches
from fedcore.trusted import messages as m
from fedcore.trusted.client.downloads import Version
from fedcore.trusted.contract import Contract

_LONGEST_CHAIN = 1000


class Downloads:
    """It saves nothing, so after a restart a client that is behind gets the whole model."""

    def __init__(self, contract: Contract) -> None:
        self._contract = contract
        self._latest: Version | None = None
        self._log: list[tuple[bytes, patches.Patch, bytes]] = []
        """The latest patches, between the hashes that each leads from and to. Together they are less than a model."""

    def digest(self, model: Tensors) -> bytes:
        """Empty where clients keep no model."""
        if not self._contract.keeps_model:
            return b""
        if self._latest is None or self._latest.model is not model:
            self._latest = Version.of(model)
        return self._latest.digest

    def publish(self, before: Tensors, target: Tensors) -> tuple[Tensors, Tensors]:
        """Rounds a new model to one that a patch can reach. Also gives what that leaves out, for the next patch."""
        if not (self._contract.training and self._contract.keeps_model):
            return target, {}
        options, base = self._contract.job.compression, self.digest(before)
        patch = patches.make(before, target, self._contract.training.pipeline.payload.large, options)
        model = patches.apply(before, patch, options)
        if self._contract.job.blocks:
            # Every chain ends at the latest model, so a client that is far behind needs only a tensor's last value.
            self._log = [(start, earlier.without(patch.whole), end) for start, earlier, end in self._log]
        self._log.append((base, patch, self.digest(model)))
        del self._log[:-_LONGEST_CHAIN]
        while sum(each.size for _, each, _ in self._log) > sum(tensor.nbytes for tensor in model.values()):
            del self._log[0]
        return model, widen({name: target[name] - model[name] for name in patch.coded})

    def fill_in(self, invite: m.Invite, request: m.ModelRequest) -> m.Invite:
        """With the patches that lead from the client's model, or else with the whole model."""
        chain: list[patches.Patch] = []
        at = request.held
        for base, patch, result in self._log:
            if base == at != invite.digest:
                chain.append(patch)
                at = result
        return replace(invite, model={}, patches=tuple(chain)) if chain and at == invite.digest else invite


def announce(request: m.Request) -> m.Request:
    """A request as it is first sent."""
    return replace(request, model={}) if isinstance(request, m.Invite) and request.digest else request
