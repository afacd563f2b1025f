"""Standardised mean differences between groups, as R's tableone gives them."""

import math
from collections.abc import Callable, Sequence
from itertools import combinations
from typing import TypeVar

T = TypeVar("T")


def of_numbers(one: Sequence[float], other: Sequence[float]) -> float:
    """Each group has its mean and deviation."""
    apart, pooled = abs(one[0] - other[0]), math.hypot(one[1], other[1]) / math.sqrt(2)
    return apart / pooled if pooled else math.inf if apart else 0.0


def of_categories(one: Sequence[float], other: Sequence[float]) -> float:
    """Yang and Dalton's (2012), from each group's share in each category.

    The mean of the two multinomial covariances is that of the mean shares less a term of rank one, so the Mahalanobis
    distance follows from the chi-squared distance, and no matrix is inverted.
    """
    distance = sum(2 * (a - b) ** 2 / (a + b) for a, b in zip(one, other, strict=True) if a + b)
    return math.sqrt(distance / (1 - distance / 4)) if distance < 4 - 1e-12 else math.inf


def over_pairs(difference: Callable[[T, T], float], groups: Sequence[T | None]) -> float | None:
    """The mean over all pairs. There is none if it is infinite, or if a group has no figures."""
    known = [group for group in groups if group is not None]
    if len(known) < max(len(groups), 2):
        return None
    found = [difference(*pair) for pair in combinations(known, 2)]
    return sum(found) / len(found) if math.isfinite(sum(found)) else None
