"""How Table 1 divides a column's values. The bins follow from the job alone, so that clients' counts add."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import torch
from torch import Tensor

from fedcore_clients.scores.suppression import fewest, is_small
from fedcore_clients.tables import Column, spell

MOST = 10
_MOST_PRIVATE = 6
_MOST_FOR_QUARTILES = 30
_LEADING = (1, 1.2, 1.4, 1.6, 1.8, 2, 3, 4, 5, 6, 7, 8, 9)
_SIZES = [float(f"{digits}e{power}") for power in range(-4, 10) for digits in _LEADING]
_ANY_SCALE = (*(-size for size in reversed(_SIZES)), 0.0, *_SIZES)


@dataclass(frozen=True)
class Bins:
    """A bin for each category, or between each two edges; and a last one for missing cells."""

    column: Column
    edges: tuple[float, ...]
    """A number's bins begin at one edge and stop short of the next, but the last includes its end."""
    is_open: bool = False
    """Whether the outer bins also hold numbers beyond the edges. Their names must not say if there are any."""

    @classmethod
    def of(cls, column: Column, private: bool, clamp: bool) -> "Bins":
        if column.values is not None:
            return cls(column, ())
        if column.range is None:
            return cls(column, (-math.inf, *_ANY_SCALE, math.inf))
        return cls(column, _round_edges(*column.range, _MOST_PRIVATE if private else MOST), not (private or clamp))

    @classmethod
    def around_round_numbers(cls, column: Column) -> "Bins":
        """For quartiles under DP. Readings heap at round numbers, and a heap on an edge would seem higher."""
        assert column.range
        low, high = column.range
        middles = ((one + other) / 2 for one, other in pairwise(_round_edges(low, high, _MOST_FOR_QUARTILES)))
        return cls(column, (low, *middles, high))

    @property
    def size(self) -> int:
        return len(self.edges) or len(self.column.values or ()) + 1

    def place(self, cells: Tensor) -> Tensor:
        # Cells are float32, so an edge must be rounded likewise for 0.7 to fall in the bin that begins at 0.7.
        found = (
            torch.bucketize(cells.contiguous(), cells.new_tensor(self.edges[1:-1]), right=True) if self.edges else cells
        )
        return torch.where(cells.isnan(), self.size - 1, found).long().clamp(0, self.size - 1)

    def names(self, whole: bool = False) -> list[str]:
        """`whole` says that the column holds whole numbers only."""
        if self.column.values is not None:
            return [spell(value) for value in self.column.values]
        edges = (-math.inf, *self.edges[1:-1], math.inf) if self.is_open else self.edges
        return [_span(low, high, high == edges[-1], whole) for low, high in pairwise(edges)]

    def merged(
        self, rows: Sequence[int], patients: Sequence[Sequence[int]], least: int, repeats: int
    ) -> tuple["Bins", list[slice]]:
        """Joins a number's bins that are small in any group, since a starred bin would show where an outlier lies.

        With no range, a few bins of similar counts are left. Each slice has the old bins that make up a new one.
        """
        rows, groups = rows[:-1], [own[:-1] for own in patients]
        if self.column.range and not any(is_small(count, least) for own in groups for count in own):
            return self, [slice(place, place + 1) for place in range(len(rows))]
        wanted, cuts = 0 if self.column.range else sum(rows) / MOST, [0]
        for place, count in enumerate(rows):
            if count and sum(rows[cuts[-1] : place]) >= max(wanted, 1):
                sides = [side for own in groups for side in (own[cuts[-1] : place], own[place:])]
                if not any(is_small(fewest(side, repeats), least) for side in sides):
                    cuts.append(place)
        cuts.append(len(rows))
        return replace(self, edges=tuple(self.edges[cut] for cut in cuts)), [slice(*ends) for ends in pairwise(cuts)]

    def counts_values(self, counts: Sequence[int]) -> bool:
        """Whether each bin in use is so narrow that it counts one whole number. The last may count two."""
        spans = zip(pairwise(self.edges), counts[:-1], strict=True)
        return all(high - low <= 1 for (low, high), count in spans if count)


def _round_edges(low: float, high: float, most: int) -> tuple[float, ...]:
    power = math.floor(math.log10((high - low) / most))
    for digit in (1, 2, 5, 10, 20):
        step = digit * 10.0**power
        first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
        if last - first <= most:
            break
    return low, *(float(f"{multiple * digit}e{power}") for multiple in range(first + 1, last)), high


def _span(low: float, high: float, closed: bool, whole: bool) -> str:
    if math.isinf(low):
        return "any" if math.isinf(high) else f"under {high:.10g}"
    if math.isinf(high):
        return f"{low:.10g} and over"
    if whole and math.ceil(low) == (math.floor(high) if closed else math.ceil(high) - 1):
        return str(math.ceil(low))
    return f"{low:.10g} to {'' if closed else '<'}{high:.10g}"
