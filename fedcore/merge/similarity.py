"""The first pass: refuses values that cannot be merged, and measures how alike the models are."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from fedcore.api.errors import InputError
from fedcore.merge.lineup import Lineup, finite


@dataclass(frozen=True)
class Similarity:
    """Of one tensor, between each source and the first. Each field has an entry for each source."""

    differs: list[bool]
    correlation: list[float]
    """NaN where either tensor is constant."""


def similarity_of(lineup: Lineup, names: Iterable[str]) -> dict[str, Similarity]:
    """The similarity of each floating-point tensor that has values."""
    found = {}
    for name in names:
        if lineup.kind(name) == "fixed":
            _require_equal(lineup, name)
        elif lineup.kind(name) != "counter" and lineup.tensors[name].count:
            found[name] = _compare(lineup, name)
    return found


def _require_equal(lineup: Lineup, name: str) -> None:
    for piece in lineup.pieces(name):
        if other := _first_with(lineup, piece != piece[0]):
            raise InputError(
                f'"{name}" differs between {lineup.sources[0].path} and {other}, and values of its type, '
                f"{lineup.tensors[name].dtype}, cannot be blended.\n"
                "If it holds quantised weights, merge the unquantised models. Otherwise their designs differ."
            )


def _compare(lineup: Lineup, name: str) -> Similarity:
    sums, squares, products = torch.zeros(3, len(lineup.sources), dtype=torch.float64)
    differs, origin = torch.zeros(len(lineup.sources), dtype=torch.bool), None
    for piece in lineup.pieces(name):
        if not piece.sum().isfinite():
            _require_same_mask(lineup, name, piece)
        values = finite(piece)
        differs |= (values - values[0]).abs().amax(1) > 0
        # Measured from its first value, a constant tensor has a variance of exactly 0.
        origin = values[:, :1] if origin is None else origin
        values = values - origin
        sums += values.sum(1)
        squares += values.square().sum(1)
        products += values @ values[0]
    count = lineup.tensors[name].count
    spreads = (squares - sums.square() / count).sqrt()
    return Similarity(differs.tolist(), ((products - sums * sums[0] / count) / (spreads * spreads[0])).tolist())


def _require_same_mask(lineup: Lineup, name: str, piece: Tensor) -> None:
    cure = "Its training may have diverged. Leave it out, or use an earlier checkpoint."
    if broken := _first_with(lineup, piece.isnan()):
        raise InputError(f'{broken}: "{name}" holds NaN.\n{cure}')
    if broken := _first_with(lineup, piece.isinf() & (piece != piece[0]).any(0)):
        raise InputError(f'{broken}: "{name}" is infinite in a place where another model differs.\n{cure}')


def _first_with(lineup: Lineup, flags: Tensor) -> str | None:
    flagged = flags.any(1).nonzero()
    return str(lineup.sources[int(flagged[0])].path) if len(flagged) else None
