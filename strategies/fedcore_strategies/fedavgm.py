import torch
from pydantic import Field

from fedcore.api import Aggregate, Bundle, Strategy, Tensors


class FedAvgM(Strategy):
    """FedAvg with momentum on the server (Hsu et al., 2019)."""

    lr: float = Field(1.0, gt=0, description="The server's learning rate.")
    momentum: float = Field(0.5, ge=0, lt=1, description="How much of the last step carries over.")

    def init(self, params: Tensors) -> Bundle:
        return {"velocity": {name: torch.zeros_like(param) for name, param in params.items()}}

    def update(self, params: Tensors, state: Bundle, aggregate: Aggregate) -> tuple[Tensors, Bundle]:
        delta = aggregate.mean["delta"]
        velocity = {name: self.momentum * state["velocity"][name] + delta[name] for name in params}
        return {name: params[name] + self.lr * velocity[name] for name in params}, {"velocity": velocity}
