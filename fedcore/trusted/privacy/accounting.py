"""Rényi accounting (Mironov, 2017) of Gaussian releases, on Opacus's analysis of Poisson sampling."""

import math
from collections.abc import Iterable
from functools import cache

from fedcore.trusted.privacy.opacus_import import load_opacus

ORDERS = (*(1 + tenth / 10 for tenth in range(1, 100)), *range(11, 128), *(round(128 * 1.05**k) for k in range(73)))
"""The last is above 4,000, which reaches the smallest ε and δ that a job may have."""

_LARGEST_EXACT_ORDER = 1000


def gaussian_rdp(sigma: float, rate: float, steps: int, order: float) -> float:
    """The Rényi cost of `steps` sums of sensitivity 1, each over a Poisson sample, with noise of deviation `sigma`.

    Mironov, Talwar and Zhang (2019), for data sets that differ by adding or removing one unit.
    """
    if rate == 1:
        return steps * order / (2 * sigma**2)
    if order > _LARGEST_EXACT_ORDER:
        return steps * _rdp_at_large_order(sigma, rate, math.ceil(order))
    load_opacus()
    from opacus.accountants.analysis.rdp import compute_rdp

    return float(compute_rdp(q=rate, noise_multiplier=sigma, steps=steps, orders=[order])[0])


def to_epsilon(rdp: float, order: float, delta: float) -> float:
    """Balle et al. (2020), Theorem 21. It may be negative, which means that ε = 0 holds."""
    return rdp + math.log1p(-1 / order) - (math.log(delta) + math.log(order)) / (order - 1)


def best_order(epsilon: float, delta: float, orders: Iterable[float] = ORDERS) -> float:
    """The order at which a plain Gaussian release reaches (ε, δ) with the least noise."""
    return max(orders, key=lambda order: (epsilon - to_epsilon(0, order, delta)) / order)


@cache
def noise_for(rdp: float, rate: float, steps: int, order: float) -> float:
    """The least deviation, to 0.01% and never less, at which `gaussian_rdp` stays within `rdp`."""
    # Sampling never costs more than using every unit, so this much is enough.
    high = math.sqrt(steps * order / (2 * rdp))
    if rate == 1:
        return high
    low = 0.01
    while high / low > 1.0001:
        middle = math.sqrt(low * high)
        low, high = (low, middle) if gaussian_rdp(middle, rate, steps, order) <= rdp else (middle, high)
    return high


def _rdp_at_large_order(sigma: float, rate: float, order: int) -> float:
    """The same binomial sum as Opacus's, whose coefficients overflow past order 1,029, kept in logarithms."""
    terms = [
        math.lgamma(order + 1)
        - math.lgamma(k + 1)
        - math.lgamma(order - k + 1)
        + k * math.log(rate)
        + (order - k) * math.log1p(-rate)
        + k * (k - 1) / (2 * sigma**2)
        for k in range(order + 1)
    ]
    top = max(terms)
    return (top + math.log(math.fsum(math.exp(term - top) for term in terms))) / (order - 1)
