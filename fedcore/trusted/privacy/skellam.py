"""The Skellam mechanism (Agarwal, Kairouz and Liu, 2021): round to whole numbers, then add whole-number noise.

A sum of Skellam variables is a Skellam variable, so clients can each add a share and the total is exactly what the
proof assumes. That is not so for Gaussian noise once each client has rounded it.
"""

import math
from dataclasses import dataclass
from typing import Self

from fedcore.api.errors import InputError
from fedcore.trusted.privacy.poisson import LARGEST_MEAN

_STEPS_PER_ROOT = 128
"""Rounding moves a vector by up to √size steps. This many steps to each of those widens the sensitivity by 0.8%."""
_FEWEST_STEPS = 4096


def skellam_rdp(variance: float, l2: float, l1: float, order: int) -> float:
    """The Rényi cost, at a whole order, of noise of this variance in each entry, given both sensitivities."""
    excess = min(((2 * order - 1) * l2**2 + 6 * l1) / (4 * variance**2), 3 * l1 / (2 * variance))
    return order * l2**2 / (2 * variance) + excess


@dataclass(frozen=True)
class Skellam:
    step: float
    """What the whole number 1 stands for."""
    variance: float
    """Of the whole noise in each entry, in steps squared."""
    l2: float
    """The sensitivity after rounding, in steps."""

    @classmethod
    def calibrate(cls, sensitivity: float, size: int, rdp: float, order: float) -> Self:
        """The least noise at which `size` numbers with this joint L2 sensitivity cost `rdp`."""
        assert order == int(order) >= 2
        steps = max(_STEPS_PER_ROOT * math.sqrt(size), _FEWEST_STEPS)
        # Two vectors that are rounded apart differ by at most one more step in each entry.
        l2 = steps + math.sqrt(size)
        l1 = math.sqrt(size) * l2
        # With the first form of the excess, cost = rdp is a quadratic in the variance.
        linear, square = order * l2**2 / 2, ((2 * order - 1) * l2**2 + 6 * l1) / 4
        variance = (linear + math.sqrt(linear**2 + 4 * rdp * square)) / (2 * rdp) * (1 + 1e-12)
        assert skellam_rdp(variance, l2, l1, int(order)) <= rdp
        if variance > 2 * LARGEST_MEAN:
            raise InputError(
                f"privacy.epsilon: it cannot be reached, as {size:,} numbers would each need noise of "
                f"{math.sqrt(variance) / steps:,.0f} times their bound, which is too much to draw accurately.\n"
                f"Make it about {math.ceil(math.sqrt(variance / (2 * LARGEST_MEAN)))} times as large, "
                "or use fewer rounds or a smaller model."
            )
        return cls(sensitivity / steps, variance, l2)

    @property
    def sigma(self) -> float:
        """The whole noise's deviation, in the values' own units."""
        return math.sqrt(self.variance) * self.step
