from abc import abstractmethod

import torch
from pydantic import Field
from torch import Tensor

from fedcore.api import Aggregate, Bundle, Strategy, Tensors


class FedOpt(Strategy):
    """Algorithm 2 of Reddi et al. (2021): no bias correction, and v starts at τ². Subclasses say how v moves."""

    lr: float = Field(0.03, gt=0, description="The server's learning rate, η.")
    beta1: float = Field(0.9, ge=0, lt=1, description="Decay of the first moment.")
    tau: float = Field(1e-3, gt=0, le=1_000_000, description="Adaptivity: the larger, the closer to plain momentum.")

    @abstractmethod
    def second_moment(self, v: Tensor, squared: Tensor) -> Tensor:
        """The next v, given the squared mean update."""

    def init(self, params: Tensors) -> Bundle:
        return {
            "m": {name: torch.zeros_like(param) for name, param in params.items()},
            "v": {name: torch.full_like(param, self.tau**2) for name, param in params.items()},
        }

    def update(self, params: Tensors, state: Bundle, aggregate: Aggregate) -> tuple[Tensors, Bundle]:
        delta = aggregate.mean["delta"]
        m = {name: self.beta1 * state["m"][name] + (1 - self.beta1) * delta[name] for name in params}
        v = {name: self.second_moment(state["v"][name], delta[name] ** 2) for name in params}
        moved = {name: params[name] + self.lr * m[name] / (v[name].sqrt() + self.tau) for name in params}
        return moved, {"m": m, "v": v}
