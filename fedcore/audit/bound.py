"""From right guesses to a lower bound on ε (Steinke, Nasr and Jagielski, 2023)."""

import math

import numpy as np

_LARGEST_EPSILON = 30.0


def p_value(canaries: int, guesses: int, right: int, epsilon: float, delta: float) -> float:
    """At most how likely an (ε, δ)-DP run is to allow this many right guesses, when each canary had a fair coin.

    With δ = 0 no attack beats randomised response, whose right guesses are binomial. δ adds 2δ × canaries times the
    largest mean probability of a run of counts that ends just under `right`.
    """
    if right == 0:
        return 1.0
    counts = np.arange(guesses + 1)
    log_ways = np.concatenate([[0.0], np.log(counts[:0:-1] / counts[1:]).cumsum()])
    chances = np.exp(log_ways - (guesses - counts) * epsilon - guesses * math.log1p(math.exp(-epsilon)))
    just_under = chances[right - 1 :: -1].cumsum() / np.arange(1, right + 1)
    return min(float(chances[right:].sum() + 2 * delta * canaries * just_under.max()), 1.0)


def lower_bound(canaries: int, guesses: int, right: int, delta: float, risk: float) -> float:
    """An ε that the guesses rule out, with all below it. It exceeds the true ε with probability at most `risk`."""
    low, high = 0.0, _LARGEST_EPSILON
    while high - low > 1e-6:
        middle = (low + high) / 2
        low, high = (middle, high) if p_value(canaries, guesses, right, middle, delta) <= risk else (low, middle)
    return low
