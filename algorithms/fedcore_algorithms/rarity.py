"""Counts of patients, by which an exact fit finds what would describe only a few of them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from fedcore.api import RunError, Tensors
from fedcore_algorithms.terms import Terms, crossed

_MODULI = (17, 19, 23)
"""Values are told apart by their bits' remainders, which say nothing of their size. One pair in 7,429 looks alike."""
REMAINDERS = sum(_MODULI)


def patients(holds: Tensor, units: Tensor) -> Tensor:
    """For each column of `holds`, how many patients have a row in which it is true."""
    distinct, owners = units.unique(return_inverse=True)
    counts = torch.zeros(len(distinct), holds.shape[1], dtype=torch.int32)
    return (counts.index_add_(0, owners, holds.int()) > 0).sum(0)


def remainders(values: Tensor, units: Tensor) -> Tensor:
    """For each column of `values`, how many patients have each remainder."""
    moduli, size = torch.tensor(_MODULI), REMAINDERS * values.shape[1]
    starts = REMAINDERS * torch.arange(values.shape[1])[:, None] + moduli.cumsum(0) - moduli
    bins = starts + (values.float() + 0.0).view(torch.int32)[:, :, None] % moduli
    pairs: Tensor = (units[:, None, None] * size + bins)[~values.isnan()].unique()
    return (pairs % size).bincount(minlength=size)


def apart(summed_remainders: Tensor) -> Tensor:
    """For each column, how many patients have another value than the commonest."""
    parts = summed_remainders.round().reshape(-1, REMAINDERS).split(_MODULI, 1)
    return torch.stack([part.sum(1) - part.amax(1) for part in parts]).amax(0)


def is_few(counts: Tensor, min_cell: int) -> Tensor:
    return (counts > 0) & (counts < min_cell)


@dataclass(frozen=True)
class Cells:
    """The patients with each mix of the values of some columns. A number's values are 0, 1 and any other.

    A cell that holds a reference has no term of its own, so hiding a term cannot hide it: the other terms describe it.
    """

    terms: Terms
    columns: Sequence[str]

    @property
    def shape(self) -> list[int]:
        return [len(self._values(name)) for name in self.columns]

    def count(self, inputs: Tensor, units: Tensor) -> Tensor:
        return patients(reduce(crossed, (self._dummies(name, inputs) for name in self.columns)), units)

    def rare(self, counts: Tensor, min_cell: int) -> Iterator[str]:
        """Those that are few and hold a reference, unless the term for their other values is few as well."""
        counts, names = counts.round().reshape(self.shape), list(self.columns)
        for axis, name in reversed(list(enumerate(self.columns))):
            if not self.terms.features[name].values and counts.select(axis, 2).any():
                counts = counts.sum(axis)
                names.remove(name)
        for cell in is_few(counts, min_cell).nonzero().tolist() if names else ():
            if counts[tuple(place or slice(None) for place in cell)].sum() >= min_cell:
                yield ", ".join(f"{name}={self._values(name)[place]}" for name, place in zip(names, cell, strict=True))

    def _values(self, name: str) -> Sequence[str]:
        return self.terms.features[name].values or ("0", "1", "any other")

    def _dummies(self, name: str, inputs: Tensor) -> Tensor:
        cells = self.terms.cells(inputs, name)
        if not self.terms.features[name].values:
            cells = cells.where((cells == 0) | (cells == 1) | cells.isnan(), 2)
        return cells == torch.arange(len(self._values(name)))


def cell_sizes(terms: Terms) -> list[int]:
    return [math.prod(Cells(terms, names).shape) for names in terms.interactions]


def require_filled_cells(terms: Terms, sums: Tensors, min_cell: int) -> None:
    for names, counts in zip(terms.interactions, sums["cells"].split(cell_sizes(terms)), strict=True):
        if cell := next(Cells(terms, names).rare(counts, min_cell), None):
            raise RunError(
                f"{' by '.join(names)}: fewer than {min_cell} patients in the analysis have {cell}, and the estimates "
                "would describe them.\nPut commoner values first, merge values, or remove the interaction."
            )
