"""AUROC from histograms of the logit, which add across clients as AUROCs themselves do not."""

import math

import torch
from torch import Tensor

_REACH, _KNEE = 100.0, 0.05


def fine_edges(bins: int) -> Tensor:
    """Edges of an even number of bins, one of them at 0. They are closest there, where a young model's logits lie."""
    half = bins // 2
    steps = torch.arange(1 - half, half, dtype=torch.float64) / (half - 1)
    return _KNEE * torch.sinh(steps * math.asinh(_REACH / _KNEE))


def bin_of(logits: Tensor, positive: Tensor, edges: Tensor) -> Tensor:
    """The negatives' bins come first. A logit of exactly 0 lies below the middle edge, as it predicts a negative."""
    return torch.bucketize(logits.double().contiguous(), edges) + positive.long() * (len(edges) + 1)


def auroc(counts: Tensor) -> float | None:
    """The share of pairs in the right order, with a tie as half.

    The two classes' noise is independent, so the count of pairs is unbiased as long as no bin is clamped at 0.
    """
    negatives, positives = counts.chunk(2)
    if min(float(negatives.sum()), float(positives.sum())) < 0.5:
        return None
    ordered = (positives * (negatives.cumsum(0) - negatives / 2)).sum()
    return unit_interval(float(ordered / (negatives.sum() * positives.sum())))


def unit_interval(share: float) -> float:
    return min(max(share, 0.0), 1.0)
