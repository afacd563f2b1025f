import torch
from pydantic import Field

from fedcore.api import Aggregate, Bundle, Strategy, Tensors


class DiLoCo(Strategy):
    """Nesterov momentum on the server, for rounds of hundreds of Adam steps (Douillard et al., 2023)."""

    lr: float = Field(0.7, gt=0, description="The server's learning rate.")
    momentum: float = Field(0.9, ge=0, lt=1, description="How much of the last step carries over.")

    def init(self, params: Tensors) -> Bundle:
        return {"velocity": {name: torch.zeros_like(param) for name, param in params.items()}}

    def update(self, params: Tensors, state: Bundle, aggregate: Aggregate) -> tuple[Tensors, Bundle]:
        delta = aggregate.mean["delta"]
        velocity = {name: self.momentum * state["velocity"][name] + delta[name] for name in params}
        moved = {name: params[name] + self.lr * (delta[name] + self.momentum * velocity[name]) for name in params}
        return moved, {"velocity": velocity}
