import itertools
import math
import random

import pytest

from fedcore.api.sections import Privacy
from fedcore.trusted.privacy.budget import Budget
from fedcore.trusted.privacy.composition import Spend, filter_order, fits
from tests.trusted.privacy.reference import gaussian_delta

DELTA = 1e-5
SIZES = (0.05, 0.1, 0.2, 0.5, 0.75, 1, 1.5, 3, 8, 100)


def job(epsilon, delta=DELTA, done=1.0):
    budget = Budget.divide(Privacy(epsilon=epsilon, delta=delta), {})
    return Spend(done * budget.whole, budget.order, delta, budget.whole)


@pytest.mark.parametrize("epsilon", [0.01, *SIZES, 1000])
def test_a_job_of_exactly_the_budget_fits_and_a_larger_one_does_not(epsilon):
    assert fits([job(epsilon)], epsilon, DELTA)
    assert not fits([job(epsilon)], epsilon * 0.999, DELTA)


@pytest.mark.parametrize("delta", [DELTA, 1e-8])
def test_two_jobs_fit_the_sum_of_their_epsilons_and_no_less(delta):
    for first, second in itertools.product(SIZES, repeat=2):
        jobs = [job(first, delta), job(second, delta)]
        assert fits(jobs, first + second, DELTA), (first, second)
        assert not fits(jobs, (first + second) * 0.999, DELTA), (first, second)


def test_ten_equal_jobs_fit_ten_times_their_epsilon():
    assert all(fits([job(size)] * 10, 10 * size, DELTA) for size in SIZES)


def test_what_an_abandoned_job_left_can_go_to_one_larger_job():
    abandoned = job(1, done=0.03)
    assert abandoned.epsilon < 0.5
    assert fits([abandoned, job(2.5)], 3, DELTA)


def test_the_order_does_not_depend_on_how_far_the_first_job_got():
    for size, budget in itertools.product(SIZES, repeat=2):
        assert len({filter_order(job(size, done=done), budget, DELTA) for done in (0.01, 0.5, 1)}) == 1


def test_a_cost_known_only_at_a_lower_order_is_refused():
    assert not fits([job(1), Spend(1e-6, 2, 0.5, 1e-6)], 2, DELTA)


def test_gaussian_jobs_that_fit_are_within_the_budget_by_the_exact_formula():
    """A Gaussian release that costs ρ at order α has μ² = 2ρ/α, and the μ² of several add."""
    draw = random.Random(0)
    for _ in range(200):
        budget, taken = draw.choice(SIZES[:-1]), []
        for _ in range(12):
            size = max(budget * draw.choice([0.1, 0.3, 0.5, 1]), 0.01)
            offer = job(size, draw.choice([1e-3, DELTA, 1e-7]), draw.choice([0.1, 1]))
            if fits([*taken, offer], budget, DELTA):
                taken.append(offer)
        if mu := math.sqrt(sum(2 * spend.rdp / spend.order for spend in taken)):
            assert gaussian_delta(mu, budget) <= DELTA
