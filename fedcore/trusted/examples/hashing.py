"""Hashes a data set's examples, and finds those that it draws at random."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from fedcore.training.forms import Batch, alone

DIGEST_BYTES = 16
_OTHER_SEEDS = 32


def digests(batch: Batch) -> Iterator[bytes]:
    """A hash of each example's input and target."""
    flat = [part.detach().reshape(len(part), -1).contiguous().view(torch.uint8) for part in batch]
    return (hashlib.blake2b(row, digest_size=DIGEST_BYTES).digest() for row in torch.cat(flat, dim=1).numpy())


class Steady(Dataset[Any]):
    """Gives a data set the same draws from the global generators for each example, every time."""

    def __init__(self, source: Dataset[Any]) -> None:
        self._source = source

    def __getitem__(self, row: int) -> Any:
        with _seeded(0):
            return self._source[row]


def examine(source: Dataset[Any], row: int) -> tuple[bytes, bool]:
    """An example's hash, as `Steady` gives it, and whether it was seen to change when read again."""
    first, has_drawn = _read(source, row, 0)
    # A flip changes only half of the readings, and a data set may draw from a generator that it seeds itself.
    seeds = range(1, 1 + (_OTHER_SEEDS if has_drawn else 1))
    return first, any(_read(source, row, seed)[0] != first for seed in seeds)


def is_steady(source: Dataset[Any], row: int) -> bool:
    """Whether `Steady` was seen to hold the example still, which it cannot for a generator of the data set's own."""
    return _read(source, row, 0) == _read(source, row, 0)


def _read(source: Dataset[Any], row: int, seed: int) -> tuple[bytes, bool]:
    with _seeded(seed):
        untouched = _next_draws()
    with _seeded(seed):
        return next(digests(alone(source[row]))), _next_draws() != untouched


def _next_draws() -> tuple[float, ...]:
    return float(torch.rand(())), np.random.random(), random.random()


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    of_torch, of_numpy, of_python = torch.get_rng_state(), np.random.get_state(), random.getstate()
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)
    try:
        yield
    finally:
        torch.set_rng_state(of_torch)
        np.random.set_state(of_numpy)
        random.setstate(of_python)
