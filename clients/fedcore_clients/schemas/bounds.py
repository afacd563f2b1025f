"""Public upper bounds, which stand in for true counts wherever a job is compared with the data's size."""

from itertools import count

_LEAST_POWER = 3
_HEADROOM = 1.5


def rounded_bound(size: int) -> int:
    """The first of 1,000, 2,000, 5,000, 10,000, … that leaves the data room to grow."""
    bounds = (digit * 10**power for power in count(_LEAST_POWER) for digit in (1, 2, 5))
    return int(next(bound for bound in bounds if bound >= _HEADROOM * size))
