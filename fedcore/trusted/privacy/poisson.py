"""Poisson variates from a given stream of uniforms, which numpy's generator cannot be handed."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

SMALLEST_MEAN = 500.0
"""From here up, any count that is not over 15 deviations from the mean is large enough for Stirling's series."""

LARGEST_MEAN = 2.0**59
"""Beyond this, a uniform's 53 bits are spread over too many counts to give each its own probability."""

_MARGIN = 1.001
"""With the published constants the hat is up to 0.03% below the distribution, for means of up to a few thousand."""


@dataclass(frozen=True)
class Hat:
    """The proposal of transformed rejection with a squeeze (Hörmann, 1993). A `place` is uniform within ±½."""

    mean: float
    width: float
    bend: float
    height: float
    squeeze: float
    """Where the place is within ±0.43, the chance of acceptance is at least this."""

    @classmethod
    def over(cls, mean: float) -> Self:
        width = 0.931 + 2.53 * math.sqrt(mean)
        height, squeeze = 1.1239 + 1.1328 / (width - 3.4), 0.9277 - 3.6224 / (width - 2)
        return cls(mean, width, -0.059 + 0.02483 * width, height * _MARGIN, squeeze / _MARGIN)

    def propose(self, place: Floats) -> Floats:
        return np.floor((2 * self.bend / _edge(place) + self.width) * place + self.mean % 1 + 0.43)

    def log_acceptance(self, place: Floats) -> Floats:
        slope = self.bend / _edge(place) ** 2 + self.width
        return log_probability(self.propose(place), self.mean) + np.log(slope / self.height)


def poisson_offsets(mean: float, count: int, uniform: Callable[[int], Floats]) -> Floats:
    """Poisson variates less ⌊mean⌋. Past 2⁵³ the counts themselves would all be even, and hide no odd value."""
    assert SMALLEST_MEAN <= mean <= LARGEST_MEAN
    hat, found, missing = Hat.over(mean), [np.empty(0)], count
    while missing > 0:
        tries = missing + missing // 6 + 16
        place, height = uniform(tries) - 0.5, uniform(tries)
        offsets = hat.propose(place)
        accepted = (np.abs(place) <= 0.43) & (height <= hat.squeeze)
        doubtful = np.flatnonzero(~accepted & (offsets > -(mean // 1)))
        accepted[doubtful] = np.log(height[doubtful]) <= hat.log_acceptance(place[doubtful])
        found.append(offsets[accepted])
        missing -= len(found[-1])
    return np.concatenate(found)[:count]


def log_probability(offsets: Floats, mean: float) -> Floats:
    """Of the counts ⌊mean⌋ + `offsets`, by Stirling's series, so that no huge terms have to cancel."""
    gap = offsets - mean % 1
    # A count of 1 may round to 0 when the mean is huge. Its probability is nothing either way.
    counts, ratio = np.maximum(mean + gap, 1.0), np.maximum(gap / mean, 2.0**-53 - 1)
    near = gap * ratio * (1 / 2 - ratio / 6 + ratio**2 / 12 - ratio**3 / 20)
    deviance = np.where(np.abs(ratio) < 1e-3, near, counts * np.log1p(ratio) - gap)
    series = 1 / (12 * counts) - 1 / (360 * counts**3) + 1 / (1260 * counts**5)
    values: Floats = -deviance - np.log(2 * math.pi * counts) / 2 - series
    return values


def _edge(place: Floats) -> Floats:
    return np.maximum(0.5 - np.abs(place), 2.0**-60)
