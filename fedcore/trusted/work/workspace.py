"""The one model on which a process does a job's work."""

from typing import Any

from torch import nn

from fedcore.api.job import Job
from fedcore.api.tensors import Tensors, snapshot
from fedcore.training import models
from fedcore.training.blocks import Blocks
from fedcore.training.weights import Weights
from fedcore.trusted.contract import Contract


class Workspace:
    """Whoever uses the model loads the tensors that it needs first. Simulated clients all share one."""

    def __init__(self, job: Job, *, for_client: bool = False) -> None:
        """`for_client` is for a deployed client. It saves the memory that only a server or a simulation needs."""
        self.job, self.for_client = job, for_client
        # Under DP the probe's model must be safe from the server's weights, even if the app always returns the same.
        self.model = models.first_model(job, copied=not (for_client and job.blocks and not job.privacy))
        self.contract = Contract.of(job, self.model, for_client=for_client)
        self.blocks = Blocks(job, self.weights.trainable) if job.blocks and self.contract.training else None
        self.cache: dict[object, Any] = {}
        """What has been found out about the model on made-up examples."""
        self._first_local = snapshot(self.weights.local)

    @property
    def weights(self) -> Weights:
        """Looked up each time, because a layer may replace a buffer instead of changing it."""
        return Weights.of(self.model)

    def load(self, model: Tensors, own: Tensors | None = None) -> nn.Module:
        """`own` has the tensors that a client keeps to itself, if it has any yet."""
        models.load(self.model, model | (self._first_local if own is None else own))
        return self.model
