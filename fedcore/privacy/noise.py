"""Gaussian and Skellam noise, and Poisson sampling from a cryptographic stream."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedcore.api.randomness import Entropy, expand
from fedcore.privacy.poisson import SMALLEST_MEAN, poisson_offsets

_GRID_BITS = 10
_TWISTER_STATE = slice(24, 24 + 8 * 624)  # where torch keeps it, in the bytes of a CPU generator's state


class Noise:
    """AES-CTR under a fresh key from `entropy`."""

    def __init__(self, entropy: Entropy) -> None:
        self._stream = expand(entropy(32))

    def add(self, values: Tensor, sigma: float) -> Tensor:
        """`values` plus Gaussian noise, in float64, rounded to a public grid of about σ / 1000.

        The low bits of a floating-point sum can betray its terms (Mironov, 2012). Rounding is post-processing, and it
        leaves none of them: some 2⁴⁰ outputs of the sampler fall into each cell near the centre.
        """
        step = math.ldexp(1.0, math.floor(math.log2(sigma)) - _GRID_BITS)
        noisy = values.double() + sigma * self._normal(values.numel()).reshape(values.shape)
        # Adding zero turns −0.0, which would tell one half of a cell from the other, into 0.0.
        return noisy.div_(step).round_().mul_(step).add_(0.0)

    def skellam(self, shape: torch.Size, variance: float) -> Tensor:
        """Whole numbers, in float64: differences of two Poisson variables. A tiny variance is raised, which is safe."""
        draws = poisson_offsets(max(variance / 2, SMALLEST_MEAN), 2 * shape.numel(), self._uniform)
        return torch.from_numpy(draws[::2] - draws[1::2]).reshape(shape)

    def sample(self, population: int, rate: float) -> Tensor:
        """The indices of a sample that holds each of `population` independently, with probability `rate`."""
        if rate >= 1:
            return torch.arange(population)
        # The gaps between members are geometric, so the time goes with the sample and not with the population.
        found, last = [np.empty(0)], -1.0
        while last < population:
            gaps = np.floor(np.log(self._uniform(int(population * rate) + 16)) / math.log1p(-rate)) + 1
            found.append(last + np.cumsum(gaps))
            last = found[-1][-1]
        indices = np.concatenate(found)
        return torch.from_numpy(indices[indices < population].astype(np.int64))

    def seed(self, generator: torch.Generator) -> None:
        """Gives a torch generator a secret state. `manual_seed` would use only 32 bits, which can be searched."""
        state = generator.manual_seed(0).get_state()
        state[_TWISTER_STATE] = torch.frombuffer(bytearray(self._stream(8 * 624)), dtype=torch.uint8)
        generator.set_state(state)

    def _uniform(self, count: int) -> NDArray[np.float64]:
        """In (0, 1], with full precision however near 0. A fixed 64 bits would cut the Gaussian's tails at 9.5σ."""
        words = np.frombuffer(self._stream(8 * count), dtype="<u8")
        values = words.astype(np.float64) * 2.0**-64
        if len(small := np.flatnonzero(words < 2**52)):
            values[small] = self._uniform(len(small)) * 2.0**-12
        return values

    def _normal(self, count: int) -> Tensor:
        """Box and Muller (1958)."""
        first, second = torch.from_numpy(self._uniform(count + count % 2)).reshape(2, (count + 1) // 2)
        radius, angle = first.log().mul_(-2).sqrt_(), second * (2 * math.pi)
        return torch.cat([radius * angle.cos(), radius * angle.sin()])[:count]
