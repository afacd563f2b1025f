"""The Skellam accounting, against privacy losses worked out from the distribution itself."""

import math
from collections import Counter

import numpy as np
import pytest
from opacus.accountants.analysis.rdp import get_privacy_spent
from scipy import optimize, special, stats

from fedcore.api import Job
from fedcore.api.errors import InputError
from fedcore.trusted.client.effects import Charge, Release
from fedcore.trusted.contract import Contract
from fedcore.trusted.privacy.skellam import Skellam, skellam_rdp
from tests.support.contracts import stage_of
from tests.support.deployment import APP
from tests.support.noisy import NoisyRig


def log_pmf(points, variance):
    if variance < 1e9:
        return np.log(special.ive(np.abs(points), variance))
    # Past the range of SciPy's Bessel function: invert the characteristic function, exp(μ(cos t − 1)).
    t, step = np.linspace(-10, 10, 201, retstep=True)
    t, step = t / math.sqrt(variance), step / math.sqrt(variance)
    return np.log(np.cos(np.outer(points, t)) @ np.exp(-2 * variance * np.sin(t / 2) ** 2) * step / (2 * math.pi))


def losses(variance, shift):
    """The log-probability and the privacy loss of each outcome, thinned where there are too many to list."""
    sigma = math.sqrt(variance)
    reach = math.ceil(sigma * (25 if variance < 1e9 else 6.5))
    stride = max(reach // 2000, 1)
    points = np.arange(-reach, reach + 1, stride)
    here = log_pmf(points, variance)
    return here + math.log(stride), here - log_pmf(points - shift, variance)


def renyi(variance, shift, order):
    mass, loss = losses(variance, shift)
    return special.logsumexp(mass + (order - 1) * loss) / (order - 1)


def epsilon_by_convolution(releases, delta, cell=4e-4, cells=2**16):
    spectrum = 1
    for (variance, shift), times in releases.items():
        mass, loss = losses(variance, shift)
        # Rounding each loss up can only raise ε.
        spectrum *= np.fft.rfft(np.bincount(np.ceil(loss / cell).astype(int) % cells, np.exp(mass), cells)) ** times
    mass, loss = np.fft.irfft(spectrum)[: cells // 2], np.arange(cells // 2) * cell
    return optimize.brentq(lambda epsilon: mass @ np.clip(-np.expm1(epsilon - loss), 0, None) - delta, 0, 12)


def test_the_reference_is_scipys_distribution_and_its_two_forms_agree():
    points = np.arange(-60, 61)
    np.testing.assert_allclose(log_pmf(points, 80), stats.skellam.logpmf(points, 40, 40), atol=1e-9)
    np.testing.assert_allclose(log_pmf(points * 2000, 1e9), log_pmf(points * 2000, 1e9 - 1), atol=1e-6)


@pytest.mark.parametrize(("variance", "shifts"), [(4, [1]), (30, [3]), (50, [2, 1, 2]), (1000, [30, 1]), (1e5, [99])])
@pytest.mark.parametrize("order", [2, 3, 8])
def test_the_bound_is_above_the_exact_divergence(variance, shifts, order):
    exact = sum(renyi(variance, shift, order) for shift in shifts)
    bound = skellam_rdp(variance, math.hypot(*shifts), sum(shifts), order)
    assert exact <= bound <= (1 + 4 / variance**0.5) * exact


@pytest.mark.parametrize("size", [1, 100, 10_000])
def test_calibration_spends_its_cost_whether_a_change_is_in_one_entry_or_in_all(size):
    mechanism = Skellam.calibrate(2.5, size, 0.5, 4)
    assert mechanism.l2 >= 2.5 / mechanism.step + math.sqrt(size) - 1e-9
    for entries in (1, size):
        exact = entries * renyi(mechanism.variance, int(mechanism.l2 / math.sqrt(entries)), 4)
        # The reference is good to 10⁻¹⁴ in each entry.
        assert 0.495 < exact <= 0.5 + entries * 1e-14


@pytest.mark.parametrize(
    ("unit", "noise", "epsilon", "rounds"),
    [("record", "distributed", 1, 6), ("client", "distributed", 8, 2), ("client", "central", 1, 3)],
)
def test_a_whole_run_costs_the_reported_epsilon_by_exact_divergences_and_less_by_convolution(
    unit, noise, epsilon, rounds
):
    contract = Contract.of(Job(rounds=rounds, app=APP, privacy={"unit": unit, "noise": noise, "epsilon": epsilon}))
    rig = NoisyRig(contract, 3).play()
    sent, order = [release.sum for release in rig.emitted("c0", Release)], contract.budget.order
    assert sent == ["statistics", *["update"] * rounds, "evaluation"]
    charged = sum((charge.cost for charge in rig.emitted("c0", Charge)), contract.budget.count)
    assert contract.budget.epsilon(charged) == pytest.approx(rig.record.epsilon)

    for side in [sent] if unit == "client" else [sent[:-1], sent[-1:]]:
        # Tensors that are clipped together share one mechanism.
        parts = [
            part
            for task in side
            for part in {id(m): m for m in stage_of(contract, "noise", task).mechanisms.values()}.values()
        ]
        releases = Counter((part.variance, int(part.l2)) for part in parts)
        rdp = sum(times * renyi(*release, order) for release, times in releases.items())
        exact, _ = get_privacy_spent(orders=[order - 0.5, order, order + 1], rdp=[math.inf, rdp, math.inf], delta=1e-5)
        tight = epsilon_by_convolution(releases, 1e-5)
        print(f"{unit}, {noise}: reported {rig.record.epsilon:.6f}, exact Rényi {exact:.6f}, convolution {tight:.4f}")
        assert 0.999 * epsilon < exact <= rig.record.epsilon <= epsilon
        assert 0.88 * epsilon < tight < epsilon


def test_noise_too_large_to_draw_is_refused():
    with pytest.raises(InputError, match=r"cannot be reached(.|\n)*times as large, or use fewer rounds"):
        Skellam.calibrate(1.0, 10**6, 1e-8, 1000)
