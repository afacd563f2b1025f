"""Takes the noise out of the ends of a histogram of scores, where it weighs most on a ranking and rows are fewest."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_CLEAR = 4.0
"""A count of this many times its noise shows that rows are there."""
_HIDDEN = 1.5
"""How many rows a tail may hide, as a multiple of one bin's noise."""


def without_empty_tails(counts: Tensor, noise: float) -> tuple[Tensor, Tensor]:
    """From noisy counts by class, time and bin: better ones, and by class and bin whether they are still as measured.

    Bins beyond all rows become exactly 0. Where the rarer class thins out, its counts follow from the other's.
    """
    cells, noise = counts.numpy(), noise * math.sqrt(counts.shape[1])
    shows = _shows(cells.sum(1), noise)
    places = np.flatnonzero(shows.any(0))
    kept = np.full(shows.shape, not len(places))
    if len(places):
        kept[:, max(places[0] - 1, 0) : places[-1] + 2] = True
    cells = cells * kept[:, None]
    by_bin = cells.sum(1)
    rare = int(by_bin.sum(1).argmin())
    if (total := by_bin[rare].sum()) > noise:
        for side in (np.s_[:], np.s_[::-1]):
            guesses = _thin_tail(by_bin[rare, side], by_bin[1 - rare, side], shows[rare, side], noise)
            by_time = cells[rare].sum(1) / total
            cells[rare, :, side][:, : len(guesses)] = by_time[:, None] * guesses
            kept[rare, side][: len(guesses)] = False
    return torch.from_numpy(cells), torch.from_numpy(kept)


def _shows(counts: NDArray[np.float64], noise: float) -> NDArray[np.bool_]:
    """Whether each count stands out from the noise, alone or with its two neighbours."""
    runs = counts.copy()
    runs[:, 1:] += counts[:, :-1]
    runs[:, :-1] += counts[:, 1:]
    return np.maximum(counts, runs / math.sqrt(3)) > _CLEAR * noise


def _thin_tail(
    rare: NDArray[np.float64], common: NDArray[np.float64], shows: NDArray[np.bool_], noise: float
) -> NDArray[np.float64]:
    """The rarer class's likely counts in the first few bins, as far as they would be lost in the noise."""
    passed = np.maximum.accumulate(common.cumsum()) / common.sum()
    # Against an even spread, how much of the class lies before the other's median. Further out it has less again.
    thinning = max(2 * np.interp(0.5, passed, rare.cumsum()) / rare.sum(), 0.0)
    is_thin = (passed * rare.sum() * max(thinning, 0.3) < _HIDDEN * noise) & (passed < 0.25) & ~shows & (thinning < 1)
    guesses: NDArray[np.float64] = common[: is_thin.argmin()] * rare.sum() / common.sum() * thinning**2
    return guesses
