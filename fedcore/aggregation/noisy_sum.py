"""Sums whose noise is not each client's own: clipped values become whole numbers on a public grid, and get Skellam
noise, in shares from the clients or all at once from the server."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from fedcore.aggregation.layout import Layout, Shapes
from fedcore.api.tensors import Tensors
from fedcore.privacy.budget import Budget, Cost
from fedcore.privacy.noise import Noise
from fedcore.privacy.skellam import Skellam


@dataclass(frozen=True)
class Part:
    """Tensors that were clipped together."""

    shapes: Shapes
    sensitivity: float
    share: float


class NoisySum:
    def __init__(self, parts: list[Part], budget: Budget, cost: Cost) -> None:
        self.mechanisms: dict[str, Skellam] = {}
        for part in parts:
            size, rdp = sum(map(math.prod, part.shapes.values())), part.share * (cost.train + cost.test)
            self.mechanisms |= dict.fromkeys(part.shapes, Skellam.calibrate(part.sensitivity, size, rdp, budget.order))
        self.layout = Layout(whole={name: shape for part in parts for name, shape in part.shapes.items()})

    def to_grid(self, values: Mapping[str, torch.Tensor]) -> Tensors:
        return {name: (values[name].double() / each.step).round_() for name, each in self.mechanisms.items()}

    def add_noise(self, whole: Mapping[str, torch.Tensor], noise: Noise, sharers: float) -> Tensors:
        """Adds enough that any `sharers` such shares make the whole noise."""
        return {
            name: whole[name] + noise.skellam(whole[name].shape, each.variance / sharers)
            for name, each in sorted(self.mechanisms.items())
        }

    def from_grid(self, whole: Mapping[str, torch.Tensor]) -> Tensors:
        return {name: whole[name] * each.step for name, each in self.mechanisms.items()}
