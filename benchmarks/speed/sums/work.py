"""The updates to be summed, and the costs of summing them."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch

from fedcore.api import ClientApp

LAYERS = 4


class Blank(ClientApp):
    """A model of zeros, so that after one round it is the mean of the updates."""

    parameters: int

    def model(self):
        return torch.nn.ParameterList(torch.zeros(self.parameters // LAYERS) for _ in range(LAYERS))

    def load(self, path):
        raise NotImplementedError("nothing is trained")

    def loss(self, outputs, targets):
        return outputs


@dataclass(frozen=True)
class Round:
    clients: int
    parameters: int
    dropouts: int = 0
    """The first clients vanish just before they upload their update, which costs a server most."""

    @property
    def timed(self) -> range:
        """Up to about a hundred of those who stay."""
        return range(self.dropouts, self.clients, max(self.clients // 100, 1))

    @cached_property
    def _base(self) -> np.ndarray:
        return np.random.default_rng(0).standard_normal(self.parameters, dtype=np.float32)

    def update(self, client: int) -> list[np.ndarray]:
        return np.split(np.roll(self._base, client), LAYERS)

    def weight(self, client: int) -> int:
        return 500 + 37 * client % 500

    def error(self, mean: list[np.ndarray]) -> float:
        """The largest distance from the survivors' weighted mean in float64."""
        survivors = range(self.dropouts, self.clients)
        total = sum(np.concatenate(self.update(each), dtype=np.float64) * self.weight(each) for each in survivors)
        return float(np.abs(np.concatenate(mean) - total / sum(map(self.weight, survivors))).max())


@dataclass
class Costs:
    """By client, and under None for the server."""

    seconds: Counter = field(default_factory=Counter)
    uploaded: Counter = field(default_factory=Counter)

    @contextmanager
    def charge(self, party: int | None) -> Iterator[None]:
        started = time.process_time()
        yield
        self.seconds[party] += time.process_time() - started
