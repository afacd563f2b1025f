import math

import numpy as np
import pytest
import torch
from scipy import stats

from fedcore.audit.bound import lower_bound, p_value
from fedcore.audit.run import mark


@pytest.mark.parametrize(("canaries", "delta", "expected"), [(100, 0, 0.702), (100, 1e-4, 0.699), (1000, 1e-4, 0.673)])
def test_75_right_of_100_give_the_bounds_of_steinke_nasr_and_jagielski(canaries, delta, expected):
    assert lower_bound(canaries, 100, 75, delta, risk=0.05) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(("guesses", "right"), [(20, 20), (300, 200), (50_000, 49_000)])
def test_without_delta_the_bound_is_the_log_odds_of_clopper_and_pearson(guesses, right):
    accuracy = stats.beta.ppf(0.01, right, guesses - right + 1)
    expected = math.log(accuracy / (1 - accuracy))
    assert lower_bound(guesses, guesses, right, 0, risk=0.01) == pytest.approx(expected, abs=1e-5)


def test_the_delta_term_agrees_with_scipys_binomial():
    binomial, shorter = stats.binom(400, 1 / (1 + math.exp(-1))), np.arange(1, 321)
    extra = ((binomial.cdf(319) - binomial.cdf(319 - shorter)) / shorter).max()
    assert p_value(5000, 400, 320, 1.0, 1e-5) == pytest.approx(binomial.sf(319) + 0.1 * extra)


@pytest.mark.parametrize(("guesses", "right"), [(0, 0), (100, 0), (100, 50)])
def test_guesses_no_better_than_chance_show_nothing(guesses, right):
    assert lower_bound(100, guesses, right, 1e-5, risk=0.05) == 0


def alarms(epsilon, claimed, delta=0.0, trials=150, canaries=300):
    """The share of audits of randomised response that exceed the claim. With probability δ it shows a coin outright."""
    random, count = np.random.default_rng(0), 0
    for _ in range(trials):
        present = random.random(canaries) < 0.5
        truthful, shown = random.random(canaries) < 1 / (1 + math.exp(-epsilon)), random.random(canaries) < delta
        answers = np.where(shown, 10.0 * (2 * present - 1), 2.0 * (present == truthful) - 1)
        scores = {name: torch.from_numpy(answers + random.random(canaries) / 2) for name in ("updates", "steps")}
        attempts, _ = mark(scores, torch.from_numpy(present), delta, confidence=0.8)
        count += max(attempt.lower_bound for attempt in attempts) > claimed
    return count / trials


def test_randomised_response_raises_false_alarms_no_more_often_than_the_confidence_allows():
    assert 0.05 < alarms(1.0, claimed=1.0) <= 0.2


def test_the_failures_that_delta_allows_raise_no_more_false_alarms():
    assert alarms(1.0, claimed=1.0, delta=1e-3, trials=80) <= 0.2


def test_randomised_response_at_twice_the_claim_is_caught():
    assert alarms(2.0, claimed=1.0, trials=20) == 1
