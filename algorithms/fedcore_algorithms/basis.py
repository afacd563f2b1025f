"""Terms that are centred and scaled, in which the steps are taken, and the way back to each column's own units."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Basis:
    """The intercept comes first, with a centre of 0 and a scale of 1."""

    centre: Tensor
    scale: Tensor

    def standardised(self, matrix: Tensor) -> Tensor:
        return (matrix - self.centre) / self.scale

    def to_own_units(self, outputs: int) -> Tensor:
        """The matrix that takes standardised coefficients there, one output after another."""
        one = torch.diag(1 / self.scale)
        one[0] -= self.centre / self.scale
        return torch.kron(torch.eye(outputs, dtype=one.dtype), one)
