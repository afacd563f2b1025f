"""Privacy losses worked out from their definitions, with none of fedcore's or Opacus's code."""

import math

import numpy as np
from scipy.special import logsumexp
from scipy.stats import norm


def renyi_by_integration(sigma, rate, order):
    """The larger divergence, of the two directions, between N(0, σ²) and (1 − q) N(0, σ²) + q N(1, σ²)."""
    z, step = np.linspace(-order / sigma - 14, order / sigma + 14, 20_001, retstep=True)
    ratio = z / sigma - 1 / (2 * sigma**2)
    if rate < 1:
        ratio = np.logaddexp(math.log1p(-rate), math.log(rate) + ratio)
    return max(logsumexp(norm.logpdf(z) + power * ratio) + math.log(step) for power in (order, 1 - order)) / (order - 1)


def gaussian_delta(mu, epsilon):
    """The exact δ at ε of telling N(0, 1) from N(μ, 1)."""
    return norm.cdf(mu / 2 - epsilon / mu) - math.exp(epsilon + norm.logcdf(-mu / 2 - epsilon / mu))


def delta_by_convolution(releases, epsilon, cell=2e-5, cells=2**20):
    """δ at ε for a `Counter` of (σ, rate), from the distribution of the summed privacy loss, in both directions."""
    z = np.linspace(-9, 9, 40_001)
    deltas = []
    for sign in (1, -1):
        spectrum = np.ones(cells // 2 + 1, dtype=complex)
        for (sigma, rate), times in releases.items():
            present = rate if sign == 1 else 0
            density = (1 - present) * norm.pdf(z) + present * norm.pdf(z - 1 / sigma)
            loss = sign * np.log(1 - rate + rate * np.exp(z / sigma - 1 / (2 * sigma**2)))
            # Rounding each loss up can only raise δ.
            mass = np.bincount(np.ceil(loss / cell).astype(int) % cells, density / density.sum(), cells)
            spectrum *= np.fft.rfft(mass) ** times
        mass, loss = np.fft.irfft(spectrum)[: cells // 2], np.arange(cells // 2) * cell
        deltas.append(float(mass @ np.clip(-np.expm1(epsilon - loss), 0, None)))
    return max(deltas)
