"""What a sum holds, which the server and every client work out from the job alone."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from fedcore.api.tensors import Tensors
from fedcore.secagg.grid import Grid, Slot, exponent_for, magnitude

Shapes = dict[str, tuple[int, ...]]

MAGNITUDES = "magnitudes"


@dataclass(frozen=True)
class Layout:
    wide: Shapes = field(default_factory=dict)
    """Numbers of unknown size, at 24 bytes each."""
    counts: Shapes = field(default_factory=dict)
    """Whole numbers, at 4 bytes each."""
    scaled: Shapes = field(default_factory=dict)
    """Numbers at 4 bytes each, on a grid that an earlier sum of their magnitudes sets."""
    whole: Shapes = field(default_factory=dict)
    """Whole numbers at 8 bytes each, in a sum that has nothing else."""

    def grid(self, members: int, exponents: tuple[int, ...] = ()) -> Grid:
        """`exponents` has one for each scaled tensor, in order of name."""
        slots = [
            Slot(name, self.scaled[name], power) for name, power in zip(sorted(self.scaled), exponents, strict=True)
        ]
        slots += [Slot(name, self.counts[name], 0) for name in sorted(self.counts)]
        slots += [Slot(name, shape, None) for name, shape in sorted((self.whole or self.wide).items())]
        return Grid(tuple(slots), members, whole=bool(self.whole))

    def scale(self) -> "Layout":
        """The layout of the sum that sets the grid."""
        return Layout(wide={MAGNITUDES: (len(self.scaled),)})

    def magnitudes(self, values: Mapping[str, torch.Tensor]) -> Tensors:
        """A client's part in that sum."""
        peaks = [magnitude(values[name]) for name in sorted(self.scaled)]
        return {MAGNITUDES: torch.tensor(peaks, dtype=torch.float64)}


def exponents_for(bounds: tuple[float, ...], members: int) -> tuple[int, ...]:
    """The grid, from the summed weighted magnitudes. No member's own can exceed their sum."""
    return tuple(exponent_for(bound, members) for bound in bounds)
