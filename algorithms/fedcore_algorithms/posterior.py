"""What noisy scores and curvatures say about the coefficients.

Near the optimum θ, the mean score at `at` is H(θ − at) plus sampling error and noise. The summed H has noise too,
which adds an error that grows with the distance to θ. Where H is no larger than its noise that distance stays unknown,
so the error keeps it unknown, and the posterior stays as wide as the prior.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

_PASSES = 6


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """Means over several steps."""

    at: Tensor
    score: Tensor
    information: Tensor
    score_noise: float
    information_noise: float
    """The deviations of the noise in each entry."""
    dispersion: float
    """The score's sampling variance is at most this times H: weights are at most 1, and a patient adds a mean."""
    ridge: Tensor

    def posterior(self, start: Tensor, spread: Tensor, distance: float) -> tuple[Tensor, Tensor]:
        """The mean and covariance, from a normal prior's means and deviations, and the squared distance to θ."""
        (values, vectors), prior = self._spectrum, spread**-2 + self.ridge / self.dispersion
        gain = values / (self.dispersion * values + self.score_noise**2 + self.information_noise**2 * distance)
        covariance = torch.linalg.inv((vectors * gain * values) @ vectors.T + prior.diag())
        pull = (vectors * gain) @ vectors.T @ self.score - prior * (self.at - start)
        return self.at + covariance @ pull, covariance

    def distance(self, start: Tensor, spread: Tensor) -> float:
        """The expected squared distance to θ, under the posterior that it leads to."""
        distance = float(spread.square().sum())
        for _ in range(_PASSES):
            mean, covariance = self.posterior(start, spread, distance)
            distance = float((mean - self.at).square().sum() + covariance.trace())
        return distance

    @cached_property
    def _spectrum(self) -> tuple[Tensor, Tensor]:
        return positive_part(self.information)


def positive_part(information: Tensor) -> tuple[Tensor, Tensor]:
    """The eigenvalues and eigenvectors, without the negative part that noise gives it."""
    values, vectors = torch.linalg.eigh(information)
    return values.clamp(min=0), vectors
