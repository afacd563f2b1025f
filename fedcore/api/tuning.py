"""How DP-SGD is fitted to what the noisy statistics show."""

import math
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """Neither field can raise the clip or lower the noise, so a client takes the server's word for them."""

    boost: float = 1.0
    """Multiplies each noisy gradient. Above 1, it falls to 1 by the last round, and is less with over four steps."""
    slack: float = 1.0
    """Multiplies the app's `clip_shares`, up to 1. More slack gives more signal against the noise, and more bias."""

    def __post_init__(self) -> None:
        if not (0 < self.boost < math.inf and 1 <= self.slack < math.inf):
            raise ValueError("a Tuning needs a positive boost and a slack of at least 1, both finite")
