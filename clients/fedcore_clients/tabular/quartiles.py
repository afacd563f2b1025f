"""Quartiles without DP, from counts on a fine grid that follows from the job alone."""

import math
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from fedcore_clients.scores.suppression import fewest
from fedcore_clients.tables import Column
from fedcore_clients.tables.columns import ends
from fedcore_clients.tabular.figures import place_of, written

QUARTERS = (0.25, 0.5, 0.75)
BLOCK = 10
"""Patients are counted in blocks of this many points, since one with several rows may be at several."""
_MOST_STEPS = 5000
_YEARS = 3000
_MOST_POINTS = 2_000_000
"""In all of a job's grids. At 4 bytes each, they are most of what a client sends."""


@dataclass(frozen=True)
class Grid:
    """A number is counted at the nearest point. Neighbours are a power of ten apart, and the outer two are infinite."""

    points: Tensor

    @property
    def size(self) -> int:
        """Whole blocks, the last of them for missing cells."""
        return BLOCK * (math.ceil(len(self.points) / BLOCK) + 1)

    def place(self, cells: Tensor) -> Tensor:
        inner = self.points[1:-1]
        beyond = torch.cat([2 * inner[:1] - inner[1:2], inner, 2 * inner[-1:] - inner[-2:-1]])
        found = torch.bucketize(cells.double().contiguous(), (beyond[1:] + beyond[:-1]) / 2)
        return torch.where(cells.isnan(), self.size - 1, found)

    def between(self, lower: int, upper: int, fraction: float, whole: bool) -> str:
        """The number so far from one point to another, off by at most one in its last digit."""
        low, high = self.points[[lower, upper]].tolist()
        if math.isinf(high - low) or math.isnan(high - low):
            sign, end = (">", min(lower, len(self.points) - 2)) if high == math.inf else ("<", max(upper, 1))
            point = float(self.points[end])
            return sign + written(point, self._last_digit(end), padded=False) if math.isfinite(point) else ""
        value, digit = low + fraction * (high - low), max(self._last_digit(lower), self._last_digit(upper))
        if (whole and digit <= 0) or not value:
            return written(value, -2, padded=False)
        return "≈" * (digit > 0) + written(value, digit)

    def _last_digit(self, place: int) -> int:
        gaps = self.points[max(place - 1, 0) : place + 2].diff()
        return round(math.log10(gaps.nan_to_num(posinf=0.0).max() or 1.0))


def grids(columns: list[Column], clamp: bool, groups: int) -> list[Grid]:
    """With very many columns and groups, each has a digit or two less."""
    for coarser in range(3):
        found = [_grid(*ends(column), clamp, coarser) for column in columns]
        if groups * sum(grid.size for grid in found) <= _MOST_POINTS:
            break
    return found


@lru_cache(256)
def _grid(low: float, high: float, clamp: bool, coarser: int) -> Grid:
    def multiples(power: int, first: int, last: int) -> Tensor:
        steps = torch.arange(first, last + 1, dtype=torch.float64)
        # Dividing rounds correctly, so 3 tenths and 30 hundredths are one point.
        return steps * 10.0**power if power >= 0 else steps / 10.0**-power

    def digits(count: int, powers: range) -> list[Tensor]:
        reach = 10 ** max(count - coarser, 1)
        return [multiples(power, -reach, reach) for power in powers]

    if math.isfinite(high - low):
        # A cell keeps about seven digits, so a finer step would claim more.
        power = max(math.ceil(math.log10((high - low) / _MOST_STEPS)) + coarser, place_of(max(-low, high)) - 5, -40)
        parts = [multiples(power, math.floor(low / 10.0**power), math.ceil(high / 10.0**power))]
        # A skewed column's quartiles may all lie within the first few steps.
        parts += digits(2, range(power - 4, power)) + digits(3, range(min(power, 3)))
    else:
        parts = digits(3, range(-3, 3 + coarser)) + digits(2, range(-8, 11))
        parts.append(multiples(coarser, 0, _YEARS // 10**coarser))
        low, high = (low, high) if clamp else (-math.inf, math.inf)
    points = torch.cat(parts).unique()
    first = min(max(int((points <= low).sum()) - 1, 0), len(points) - 2)
    kept = points[first : max(int((points < high).sum()) + 1, first + 2)]
    return Grid(torch.cat([kept.new_tensor([-math.inf]), kept, kept.new_tensor([math.inf])]))


@dataclass(frozen=True)
class Ranks:
    """One column's values in one group."""

    grid: Grid
    rows: Tensor
    patients: Tensor
    """The fewest and the most that each block can hold."""
    present: int
    """At least this many patients have a value."""
    repeats: int

    def quantile(self, share: float, whole: bool, interpolated: bool, min_cell: int) -> str | None:
        """NumPy's linear method, or else its inverted CDF. None if few patients lie at or beyond it on either side."""
        running = self.rows[:-BLOCK].cumsum(0)
        count = int(running[-1])
        rank = share * (count - 1) if interpolated else math.ceil(share * count) - 1
        lower, upper = (int((running <= each).sum()) for each in (math.floor(rank), math.ceil(rank)))
        least, most = (each[:-1].long().tolist() for each in self.patients)
        end, start = lower // BLOCK + 1, upper // BLOCK
        sides = [
            (int(running[lower]), fewest(least[:end], self.repeats), self.present - sum(most[end:])),
            (int(self.rows[upper:-BLOCK].sum()), fewest(least[start:], self.repeats), self.present - sum(most[:start])),
        ]
        if any(min(rows, max(patients)) < min_cell for rows, *patients in sides):
            return None
        return self.grid.between(lower, upper, rank % 1, whole)
