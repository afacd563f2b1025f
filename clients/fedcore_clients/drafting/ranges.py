"""Ranges that hold a sample's numbers without being anyone's number."""

import math
from decimal import Decimal

import numpy as np
from numpy.typing import NDArray

_SENTINELS = (-9999, -999, -99, -9, -1, 99, 888, 999, 9999, 99999)


def outward(numbers: NDArray[np.float64]) -> tuple[int | float, int | float]:
    """Round ends strictly beyond the numbers, except that 0 stays the floor of what is never negative."""
    low, high = Decimal(repr(float(numbers.min()))), Decimal(repr(float(numbers.max())))
    rough = (high - low or abs(high) or Decimal(1)) / 8
    if not (numbers % 1).any():
        rough = max(rough, Decimal(2))
    # Finer steps than a 32-bit float can hold would leave the ends where they were.
    rough = max(rough, max(abs(low), abs(high)) / 10**5)
    step = next(step for step in (Decimal(digit).scaleb(rough.adjusted()) for digit in (1, 2, 5, 10)) if step >= rough)
    bottom, top = (math.ceil(low / step) - 1) * step, (math.floor(high / step) + 1) * step
    return _plain(max(bottom, Decimal(0)) if low >= 0 else bottom), _plain(top)


def sentinel(numbers: NDArray[np.float64]) -> int | None:
    """A number such as 999 that lies far from the rest, and so may stand for "unknown"."""
    rest = numbers[~np.isin(numbers, _SENTINELS)]
    if not len(rest):
        return None
    low, high = rest.min(), rest.max()
    far = (each for each in _SENTINELS if each > 2 * high - low or each < (0 if low > 0 else 2 * low - high))
    return next((each for each in far if each in numbers), None)


def _plain(number: Decimal) -> int | float:
    return int(number) if number == int(number) else float(number)
