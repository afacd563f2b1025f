import math

import numpy as np
import pytest
import torch
from scipy import stats

from fedcore.trusted.privacy.noise import Noise
from fedcore.trusted.privacy.poisson import LARGEST_MEAN, SMALLEST_MEAN, Hat, log_probability, poisson_offsets
from tests.support.rig import entropy_from

DRAWS = 200_000


def fits(draws, edges, below):
    """The p-value of a χ² test, given the probability of falling at or below each edge."""
    seen = np.bincount(np.searchsorted(edges, draws), minlength=len(edges) + 1)
    return stats.chisquare(seen, np.diff([0, *below, 1]) * len(draws)).pvalue


@pytest.mark.parametrize("mean", [SMALLEST_MEAN, 777.7, 12_345.6, 1e9 + 0.5, 1e13, LARGEST_MEAN])
def test_draws_follow_the_poisson_distribution(mean):
    draws = poisson_offsets(mean, DRAWS, np.random.default_rng(0).random)
    edges = np.unique(np.round(np.linspace(-3.5, 3.5, 150) * math.sqrt(mean)))
    # At the largest means the Gaussian is within 10⁻⁷ of it.
    below = stats.poisson.cdf(mean // 1 + edges, mean) if mean < 1e10 else stats.norm.cdf(edges / math.sqrt(mean))
    assert fits(draws, edges, below) > 0.001


@pytest.mark.parametrize("mean", [SMALLEST_MEAN, 777.7, 1e6 + 0.25, 1e8])
def test_probabilities_are_scipys(mean):
    offsets = np.round(np.linspace(-15, 15, 301) * math.sqrt(mean))
    expected = stats.poisson.logpmf(mean // 1 + offsets, mean)
    np.testing.assert_allclose(log_probability(offsets, mean), expected, rtol=0, atol=1e-11 + mean * 1e-14)


def test_probabilities_keep_their_digits_at_the_largest_mean():
    offsets = np.round(np.linspace(-6, 6, 101) * math.sqrt(LARGEST_MEAN))
    expected = stats.norm.logpdf(offsets, scale=math.sqrt(LARGEST_MEAN))
    np.testing.assert_allclose(log_probability(offsets, LARGEST_MEAN), expected, rtol=0, atol=1e-7)


@pytest.mark.parametrize("mean", [SMALLEST_MEAN, 500.5, 513.9, 777.3, 1000.0, 5e3, 1e5, 1e9, LARGEST_MEAN])
def test_the_hat_is_above_the_distribution_and_the_squeeze_below(mean):
    hat, place = Hat.over(mean), np.linspace(-0.495, 0.495, 200_001)
    chance = np.exp(hat.log_acceptance(place))
    assert chance.max() <= 1
    assert chance[np.abs(place) <= 0.43].min() >= hat.squeeze


def test_skellam_noise_follows_scipys_distribution():
    draws = Noise(entropy_from(0)).skellam(torch.Size([DRAWS]), 3001.0).numpy()
    edges = np.arange(-180, 181, 3)
    assert fits(draws, edges, stats.skellam.cdf(edges, 1500.5, 1500.5)) > 0.001


@pytest.mark.parametrize("variance", [2.0**55, 2 * LARGEST_MEAN])
def test_huge_noise_still_hides_the_lowest_bits(variance):
    draws = Noise(entropy_from(1)).skellam(torch.Size([50_000]), variance)
    assert stats.chisquare(np.bincount(draws.long().numpy() % 64, minlength=64)).pvalue > 0.001


def test_a_tiny_variance_is_raised_and_not_dropped():
    assert Noise(entropy_from(2)).skellam(torch.Size([20_000]), 1e-3).var() == pytest.approx(1000, rel=0.05)
