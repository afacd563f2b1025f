"""TIES keeps the largest changes of a whole model. This finds where to cut without holding the model."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from fedcore.merge.lineup import Lineup, finite

_BINS = 1 << 16


def magnitudes(changes: Tensor) -> Tensor:
    """The bits of each size as a float32, which sort as the sizes do."""
    return changes.abs().float().view(torch.int32)


def find_cuts(lineup: Lineup, density: float, first: Iterable[str], second: Iterable[str]) -> Tensor:
    """For each model, the least magnitude that is kept: one pass counts the upper 16 bits, and another the lower.

    A tensor that a model left as it was, such as a frozen layer or a mask, is no part of its task vector.
    """
    counts = torch.zeros(len(lineup.models), _BINS, dtype=torch.int64)
    for name in first:
        changed = torch.zeros(len(counts), dtype=torch.bool)
        for piece in _changes(lineup, name):
            counts.scatter_add_(1, (piece >> 16).long(), torch.ones(1, dtype=torch.int64).expand(piece.shape))
            changed |= piece.amax(1) > 0
        counts[~changed, 0] -= lineup.tensors[name].count
    upper, left = _descend(counts, (counts.sum(1, keepdim=True).double() * density).round().long().clamp(min=1))

    counts.zero_()
    for name in second:
        for piece in _changes(lineup, name):
            counts.scatter_add_(1, (piece & _BINS - 1).long(), (piece >> 16 == upper).long())
    return upper << 16 | _descend(counts, left)[0]


def _changes(lineup: Lineup, name: str) -> Iterator[Tensor]:
    for piece in map(finite, lineup.pieces(name)):
        yield magnitudes(piece[1:] - piece[0])


def _descend(counts: Tensor, rank: Tensor) -> tuple[Tensor, Tensor]:
    """The bin of each row's rank-th largest value, and its rank within that bin."""
    above = counts.sum(1, keepdim=True) - counts.cumsum(1)
    bins = (above >= rank).sum(1, keepdim=True)
    return bins.int(), rank - above.gather(1, bins)
