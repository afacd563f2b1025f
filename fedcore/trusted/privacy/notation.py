"""How ε is written."""

import math


def rounded_up(value: float) -> str:
    """To three figures, and upward, so that no guarantee reads as stronger than it is."""
    if not 1e-300 < value < 1e6:
        return f"{value:g}"
    unit = 10.0 ** (math.floor(math.log10(value)) - 2)
    return f"{math.ceil(value / unit - 1e-6) * unit:g}"
