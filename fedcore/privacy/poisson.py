"""Poisson variates from a given stream of uniforms, which numpy's generator cannot be handed."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

SMALLEST_MEAN = 500.0
"""From here up, any count that is not over 15 deviations from the mean is large enough for Stirling's series."""


def poisson(mean: float, count: int, uniform: Callable[[int], Floats]) -> Floats:
    """Whole numbers, by transformed rejection with a squeeze (Hörmann, 1993)."""
    assert mean >= SMALLEST_MEAN
    width = 0.931 + 2.53 * math.sqrt(mean)
    bend = -0.059 + 0.02483 * width
    hat, squeeze = 1.1239 + 1.1328 / (width - 3.4), 0.9277 - 3.6224 / (width - 2)
    found, missing = [np.empty(0)], count
    while missing > 0:
        tries = missing + missing // 6 + 16
        place, height = uniform(tries) - 0.5, uniform(tries)
        edge = np.maximum(0.5 - np.abs(place), 2.0**-60)
        # The whole part of the mean is added last, or a large one would leave no digits for the rest.
        counts = np.floor((2 * bend / edge + width) * place + mean % 1 + 0.43) + math.floor(mean)
        accepted = (edge >= 0.07) & (height <= squeeze)
        doubtful = np.flatnonzero(~accepted & (counts >= 1))
        envelope = np.log(height[doubtful] * hat / (bend / edge[doubtful] ** 2 + width))
        accepted[doubtful] = envelope <= log_probability(counts[doubtful], mean)
        found.append(counts[accepted])
        missing -= len(found[-1])
    return np.concatenate(found)[:count]


def log_probability(counts: Floats, mean: float) -> Floats:
    """With Stirling's series in place of the factorial, so that no huge terms have to cancel."""
    gap = counts - mean
    series = 1 / (12 * counts) - 1 / (360 * counts**3) + 1 / (1260 * counts**5)
    values: Floats = gap - counts * np.log1p(gap / mean) - np.log(2 * math.pi * counts) / 2 - series
    return values
