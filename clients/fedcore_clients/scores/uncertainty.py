"""95% confidence intervals from sums, for rows that are independent or that `by_patient` has weighted."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from fedcore.api import Total, Totals

Interval = tuple[float, float]
Statistic = Callable[[Tensor], Tensor]

Z = 1.959964
MOST_NOISE = 0.125
"""With this deviation, noise alone makes a 95% interval as wide as the way from chance to a perfect AUROC."""
_RESAMPLES = 200


def unit_interval(share: float) -> float:
    return min(max(share, 0.0), 1.0)


def by_patient(totals: Totals) -> Totals:
    """The same means, as if from one row for each patient.

    Sums cannot say how alike a patient's rows are, so intervals take them for copies.
    """
    patients = totals.rows - totals.repeats
    sums = {name: total * (patients / totals.rows) for name, total in totals.sums.items()}
    return replace(totals, sums=sums, rows=patients, repeats=0)


def wilson(share: float, count: float) -> Interval:
    pull = Z**2 / max(count, 1.0)
    reach = math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    return unit_interval((share + pull / 2 - reach) / (1 + pull)), unit_interval(
        (share + pull / 2 + reach) / (1 + pull)
    )


def standard_error(statistic: Statistic, counts: Tensor) -> float:
    """The infinitesimal jackknife of a statistic that does not change when all counts are scaled.

    A row's influence is the derivative by its bin's count. For AUROC this is DeLong's estimate.
    """
    with torch.enable_grad():
        weights = counts.clamp(min=0).requires_grad_()
        [influence] = torch.autograd.grad(statistic(weights), weights)
    return math.sqrt(float((weights.detach() * influence**2).sum()))


def around_share(share: float, error: float, count: float) -> Interval:
    """Symmetric in the logit. A perfect score shows no spread, so it gets Wilson's interval for `count` trials."""
    if not (1e-9 < share < 1 - 1e-9 and error > 1e-9):
        return wilson(share, count)
    logit, reach = math.log(share / (1 - share)), Z * error / (share * (1 - share))
    low, high = torch.tensor([logit - reach, logit + reach], dtype=torch.float64).sigmoid().tolist()
    return low, high


def lost_in_noise(counts: Tensor, noise: float) -> bool:
    """Whether these bins' total may be near 0. A score that divides by it can then be anything."""
    return bool(noise) and float(counts.sum()) < Z * noise * math.sqrt(int(counts.count_nonzero()))


def positive_limit(score: float, most: float) -> float:
    """The noise that makes a loss or an error meaningless: `most`, or enough that it might be 0."""
    return min(score / Z, most)


def around_positive(mean: float, relative_error: float) -> Interval:
    """Symmetric in the logarithm, since losses and errors are skewed."""
    factor = math.exp(min(Z * relative_error, 50.0))
    return mean / factor, mean * factor


def around_bounded(mean: float, bound: float, count: float) -> Interval:
    """For values from 0 to `bound`, whose variance is at most that of values at those two ends."""
    low, high = wilson(unit_interval(mean / bound), count)
    return min(low * bound, mean), max(high * bound, mean)


def mean_sums(
    name: str, of: Callable[[Tensor, Tensor], Tensor], bound: float | None, share: float = 1.0
) -> dict[str, Total]:
    """What `around_mean` needs. Under DP the bound stands in for the squares, which saves their budget."""
    squares = {} if bound else {f"{name}.squares": Total(lambda *batch: of(*batch).double() ** 2)}
    return {name: Total(of, bound=bound, share=share)} | squares


def mean_and_error(totals: Totals, name: str) -> tuple[float, float]:
    mean, square = (float(totals.sums[each]) / totals.rows for each in (name, f"{name}.squares"))
    return mean, math.sqrt(max(square - mean**2, 0.0) / (totals.rows - 1)) if totals.rows > 1 else math.nan


def around_mean(totals: Totals, name: str, bound: float) -> Interval:
    """For a quantity that is never negative, and under DP at most `bound`."""
    if f"{name}.squares" not in totals.sums:
        return around_bounded(max(float(totals.sums[name]) / totals.rows, 0.0), bound, totals.rows)
    mean, error = mean_and_error(totals, name)
    return around_positive(mean, error / mean) if mean > 0 else (0.0, 0.0)


def blur(statistic: Statistic, sums: Tensor, noise: float) -> float:
    """About how far DP noise has moved a statistic: its deviation when as much noise is added again.

    A sum of exactly 0 has been cleared of its noise.
    """
    if not noise:
        return 0.0
    # This noise protects nothing, so it may be seeded.
    draws = sums + noise * (sums != 0) * torch.randn(_RESAMPLES, len(sums), generator=torch.Generator().manual_seed(0))
    results = torch.stack([statistic(draw) for draw in draws])
    return float(results.nanquantile(results.new_tensor([0.16, 0.84])).diff()) / 2


def widened(share: float, interval: Interval, noise: float) -> Interval:
    """Adds DP noise to a share's sampling error. The two are independent."""
    below, above = (math.hypot(share - end, Z * noise) for end in interval)
    return unit_interval(share - below), unit_interval(share + above)
