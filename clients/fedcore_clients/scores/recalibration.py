"""The calibration slope and intercept: logistic regressions of the outcome on the logit, from its fine histogram."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from fedcore_clients.scores.ranking import fine_edges
from fedcore_clients.scores.uncertainty import Z

Fit = tuple[float, float, float]
"""An estimate, and the ends of its Wald interval."""

_STEPS, _HALVINGS = 100, 60
_LEAST_SPREAD = 3.0
"""The logits' deviation, in widths of a bin. Rounding to the bins then moves the slope by under 1%."""


def intercept_and_slope(counts: Tensor, weight: float) -> tuple[Fit | None, Fit | None]:
    """The intercept is fitted with the slope held at 1. `weight` is what a row counts for in an interval.

    Each is None where the bins cannot tell it, or it has no finite value.
    """
    negatives, positives = counts.chunk(2)
    rows, edges = negatives + positives, fine_edges(len(negatives))
    # The outer bins are open, so their rows' logits are unknown.
    if rows[0] or rows[-1] or not (negatives.any() and positives.any()):
        return None, None
    used = rows[1:-1] > 0
    logits, widths = ((edges[1:] + edges[:-1]) / 2)[used], edges.diff()[used]
    negatives, positives, rows = (weight * each[1:-1][used] for each in (negatives, positives, rows))
    centred, ones = logits - rows @ logits / rows.sum(), torch.ones_like(logits)
    intercept = _last_coefficient(ones[:, None], logits, positives, rows)
    low, high = logits[negatives > 0], logits[positives > 0]
    if high.min() >= low.max() or low.min() >= high.max() or rows @ centred**2 < _LEAST_SPREAD**2 * rows @ widths**2:
        return intercept, None
    return intercept, _last_coefficient(torch.stack([ones, centred], 1), 0 * logits, positives, rows)


def _last_coefficient(terms: Tensor, offset: Tensor, positives: Tensor, rows: Tensor) -> Fit | None:
    """By Newton steps, each halved until the likelihood does not fall."""

    def loss(coefficients: Tensor) -> Tensor:
        logits = offset + terms @ coefficients
        return -(positives @ functional.logsigmoid(logits) + (rows - positives) @ functional.logsigmoid(-logits))

    coefficients = terms.new_zeros(terms.shape[1])
    for _ in range(_STEPS):
        logits = offset + terms @ coefficients
        covariance, singular = torch.linalg.inv_ex(terms.T * (rows * logits.sigmoid() * (-logits).sigmoid()) @ terms)
        if singular:
            return None
        score = terms.T @ (positives - rows * logits.sigmoid())
        step = covariance @ score
        if score @ step < 1e-8:
            estimate, reach = float(coefficients[-1] + step[-1]), Z * math.sqrt(abs(covariance[-1, -1]))
            return estimate, estimate - reach, estimate + reach
        # Where every risk is all but 0 or 1 the curvature vanishes, and the step is vast.
        step /= max(float((terms @ step).abs().max()) / 100, 1.0)
        for _ in range(_HALVINGS):
            if loss(coefficients + step) <= loss(coefficients):
                break
            step /= 2
        coefficients = coefficients + step
    return None
