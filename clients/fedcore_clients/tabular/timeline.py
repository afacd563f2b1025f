"""The intervals in which a survival model's hazard is constant, and a first guess at it, from a histogram of times."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedcore.api import Histogram, Tensors

INTERVALS = 8
_BEYOND = 1.5
"""How far the last interval reaches, against the time by which all but a few events have happened."""
_NO_HAZARD = 1e-12

Array = NDArray[np.float64]


@dataclass(frozen=True)
class Timeline:
    bounds: Tensor
    """Where each bin of the histogram ends. The first begins at 0."""

    @classmethod
    def fine(cls) -> "Timeline":
        """Wide enough for any unit, from years to milliseconds."""
        return cls(2 ** (torch.arange(-20 * 8, 50 * 8, dtype=torch.float64) / 8))

    @classmethod
    def coarse(cls, longest: float) -> "Timeline":
        """For DP, where every bin carries noise."""
        return cls(longest * 2 ** torch.arange(-7, 1, dtype=torch.float64))

    def histogram(self) -> Histogram:
        def bins(_: Tensor, targets: Tensor) -> Tensor:
            places = torch.bucketize(targets[:, 1].double().contiguous(), self.bounds[:-1])
            return places + (targets[:, 0] > 0.5) * len(self.bounds)

        return Histogram(bins, size=2 * len(self.bounds), share=0.7)

    def fit(self, counts: Tensor, noise: float, least: float = 0.0) -> Tensors:
        """Intervals that have equally many events, and the logarithm of the hazard that builds up over each.

        Each has `least` events or more. Those left over have no length.
        """
        widths = self.bounds.diff(prepend=self.bounds.new_zeros(1))
        # Counts within their noise give way to a broad guess at how times spread.
        guess = noise * (widths / widths.sum()).sqrt()
        censored, events = (counts.reshape(2, -1) - noise / 2).clamp(min=0) + guess
        spread = events if events.sum() > 0 else censored
        last = int(spread.nonzero().max()) + 1
        running, knots = np.append(0.0, spread[:last].cumsum(0)), np.append(0.0, self.bounds[:last])
        levels = np.arange(1, INTERVALS + 1) / INTERVALS * running[-1]
        ends = torch.from_numpy(_shared_ends(running, knots, least) if least else np.interp(levels, running, knots))
        used = ends.diff(prepend=ends.new_zeros(1)) > 0
        exposure = (censored + events) @ elapsed(self.bounds - widths / 2, ends[None])
        within = np.diff(np.interp(ends, knots, running), prepend=0.0).clip(min=0.5 / INTERVALS)
        # Few rows get far into a last interval that reaches beyond the events, so more can build up over it.
        hazard = (torch.from_numpy(within) / exposure.clamp(min=1)).clamp(max=5 if least else 1).where(used, _NO_HAZARD)
        return {"ends": ends.float(), "baseline.weight": hazard.log().float()[:, None]}


def _shared_ends(running: Array, knots: Array, least: float) -> Array:
    """Ends that show no one patient's time. `running` has how many events there are by each of the `knots`."""
    total, places = running[-1], [0]
    for place in np.searchsorted(running, np.arange(1, INTERVALS) / INTERVALS * total):
        if min(running[place] - running[places[-1]], total - running[place]) >= least:
            places.append(place)
    last = _BEYOND * knots[np.searchsorted(running, max(total - least + 1, 1))]
    ends = [*knots[places[1:] or [1]], last]
    # The last interval takes any later event, so those with no length come early.
    return np.array(ends[:1] * (INTERVALS - len(ends)) + ends)


def elapsed(times: Tensor, ends: Tensor) -> Tensor:
    """The share of each interval that has passed by each time, with the shape (times, intervals)."""
    starts = torch.cat([torch.zeros_like(ends[:, :1]), ends[:, :-1]], 1)
    return ((times[:, None] - starts) / (ends - starts).clamp(min=1e-30)).clamp(0, 1)
