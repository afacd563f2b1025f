"""The intervals in which a survival model's hazard is constant, and a first guess at it, from a histogram of times."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedcore.api import Histogram, Tensors

INTERVALS = 8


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

    def fit(self, counts: Tensor, noise: float) -> Tensors:
        """Intervals that have equally many events, and the logarithm of the hazard that builds up over each."""
        widths = self.bounds.diff(prepend=self.bounds.new_zeros(1))
        # Counts within their noise give way to a broad guess at how times spread.
        guess = noise * (widths / widths.sum()).sqrt()
        censored, events = (counts.reshape(2, -1) - noise / 2).clamp(min=0) + guess
        spread = events if events.sum() > 0 else censored
        last = int(spread.nonzero().max()) + 1
        running = np.append(0.0, spread[:last].cumsum(0))
        levels = np.arange(1, INTERVALS + 1) / INTERVALS * running[-1]
        ends = torch.from_numpy(np.interp(levels, running, np.append(0.0, self.bounds[:last])))
        exposure = (censored + events) @ elapsed(self.bounds - widths / 2, ends[None])
        hazard = (events.sum().clamp(min=0.5) / INTERVALS / exposure.clamp(min=1)).clamp(max=1)
        return {"ends": ends.float(), "baseline.weight": hazard.log().float()[:, None]}


def elapsed(times: Tensor, ends: Tensor) -> Tensor:
    """The share of each interval that has passed by each time, with the shape (times, intervals)."""
    starts = torch.cat([torch.zeros_like(ends[:, :1]), ends[:, :-1]], 1)
    return ((times[:, None] - starts) / (ends - starts).clamp(min=1e-30)).clamp(0, 1)
