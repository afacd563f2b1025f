"""How DP-SGD is fitted to what the noisy statistics show."""

import math
from dataclasses import dataclass

import torch

from fedcore.api.tensors import Bundle

TUNING = "fedcore.tuning"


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


def as_shared(tuning: Tuning | None) -> Bundle:
    """As it travels, beside what the strategy shares."""
    if tuning is None:
        return {}
    return {TUNING: {name: torch.tensor(value, dtype=torch.float64) for name, value in vars(tuning).items()}}


def split_tuning(shared: Bundle) -> tuple[Tuning | None, Bundle]:
    """Any tuning that the server sent, and what is the strategy's."""
    tuning = Tuning(**{name: float(value) for name, value in shared[TUNING].items()}) if TUNING in shared else None
    return tuning, {group: part for group, part in shared.items() if group != TUNING}
