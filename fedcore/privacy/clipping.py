"""Bounding what one unit of privacy can add to a sum."""

from collections.abc import Sequence

import torch
from torch import Tensor


def clip_rows(parts: Sequence[Tensor], bound: float) -> list[Tensor]:
    """Scales row i of every part, jointly, to an L2 norm of at most `bound`. The results are float64.

    A row that is not finite becomes zero. Failing on it instead would tell the server that such a row exists.
    """
    rows = [part.to(torch.float64, copy=True).reshape(len(part), part.shape[1:].numel()) for part in parts]
    norms = torch.stack([torch.linalg.vector_norm(part, dim=1) for part in rows]).norm(dim=0)
    scale = (bound / norms).clamp_(max=1.0)[:, None]
    spoilt = norms.isfinite().logical_not_().nonzero()[:, 0]
    return [
        row.mul_(scale).index_fill_(0, spoilt, 0.0).reshape(part.shape) for row, part in zip(rows, parts, strict=True)
    ]


def mean_by_unit(rows: Tensor, owners: Tensor) -> Tensor:
    """The mean of each unit's rows. `owners` numbers the units from 0."""
    counts = torch.bincount(owners)
    sums = rows.new_zeros(len(counts), *rows.shape[1:]).index_add_(0, owners, rows)
    return sums / counts.reshape(-1, *[1] * (rows.dim() - 1))
