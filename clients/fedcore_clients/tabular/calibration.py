"""Suits DP-SGD to how rare the outcome is and how much noise there is, so that a model's outputs are risks.

`share` is the outcome's share of the rows, and `noise` is as `ClientApp.tune` is given it. The constants were chosen on
made-up tables, the stroke trial and a few other public tables, with outcomes from 2% to 90%.
"""

from torch import Tensor

_LEAST_PACE, _QUIET = 0.3, 0.009
_MOST_SLACK = 4.0
_RAREST = 0.002


def shares_of(counts: Tensor, noise: float) -> Tensor:
    """Each class's share of the rows. A count within its noise may be luck, and would give wild odds."""
    counts = counts.clamp(min=max(noise, 0.5))
    return (counts / counts.sum()).clamp(min=_RAREST)


def boost_for(share: float, noise: float, most_pace: float) -> float:
    """The loss's curvature is in proportion to the share, so a rare outcome needs longer steps to converge.

    The more noise there is against that share, the shorter they are, so that the model averages more of them.
    """
    return min(max(_QUIET * share / noise, _LEAST_PACE), most_pace) / share


def slack_for(share: float, noise: float) -> float:
    """Where noise does more harm than bias, and neither of two classes is rare, every row may as well fill the clip."""
    return 1 + (_MOST_SLACK - 1) * _between(noise / share, _QUIET, 0.024) * _between(share, 0.15, 0.3)


def _between(value: float, low: float, high: float) -> float:
    return min(max((value - low) / (high - low), 0.0), 1.0)
