"""Every batch of several clients at once, padded to one size."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from fedcore.api.sections import Train
from fedcore.privacy.schedule import count_steps
from fedcore.training.examples import Examples, pooled
from fedcore.training.loop import BATCH_SIZE

_LARGEST_COPY = 2**29


@dataclass(frozen=True)
class Batch:
    """One step of the first few clients. The examples come one client after another."""

    inputs: Tensor
    targets: Tensor
    shares: Tensor
    """With the shape (clients, examples): each one's part in its client's mean loss. Padding has none."""


def steps_of(train: Train, rows: int) -> int:
    return count_steps(train, rows, train.batch_size or BATCH_SIZE)


def in_one_table(clients: Mapping[str, Examples]) -> Mapping[str, Examples]:
    """Joins the clients' tables once, if the copy is small, so that no round has to."""
    tables = {id(each.source): each.source for each in clients.values()}.values()
    if (
        not tables
        or sum(tensor.nbytes for table in tables for tensor in cast(TensorDataset, table).tensors) > _LARGEST_COPY
    ):
        return clients
    whole = pooled(list(clients.values()))
    parts = whole.rows.split([len(each) for each in clients.values()])
    return {name: Examples(whole.source, rows) for name, rows in zip(clients, parts, strict=True)}


class Batches:
    """The clients must come in order of falling steps, so that those still training are always the first."""

    def __init__(self, train: Train, clients: Sequence[Examples], seeds: Sequence[int]) -> None:
        pool = pooled(clients)
        self._tables = cast(TensorDataset, pool.source).tensors
        rows = np.array([len(each) for each in clients])
        self.rows = torch.from_numpy(rows).double()
        per_epoch = -(-rows // (train.batch_size or BATCH_SIZE))
        counts, which = np.unique(rows, return_inverse=True)
        self.steps = np.array([steps_of(train, count) for count in counts.tolist()])[which]
        epochs = -(-self.steps // per_epoch)

        generator, shuffles = torch.Generator(), []
        for seed, count, passes in zip(seeds, rows.tolist(), epochs.tolist(), strict=True):
            generator.manual_seed(seed)
            shuffles += [torch.randperm(count, generator=generator) for _ in range(passes)]

        # A row for each step and a column for each client, with batches cut as `tensor_split` cuts them.
        step = np.arange(self.steps[0])[:, None]
        epoch, number = np.divmod(np.minimum(step, self.steps - 1), per_epoch)
        smaller, larger_ones = np.divmod(rows, per_epoch)
        sizes = smaller + (number < larger_ones)
        starts = _starts(rows * epochs) + epoch * rows + number * smaller + np.minimum(number, larger_ones)
        # Padding repeats the batch's last example, so it cannot be NaN unless the batch is.
        slots = np.arange(sizes.max())
        places = starts[..., None] + np.minimum(slots, sizes[..., None] - 1)
        self._rows = torch.from_numpy(pool.rows.numpy()[torch.cat(shuffles).numpy()[places] + _starts(rows)[:, None]])
        self._shares = torch.from_numpy((slots < sizes[..., None]) / sizes[..., None])
        self.sizes = torch.from_numpy(sizes * (step < self.steps))
        """With the shape (steps, clients): the examples in each batch."""

    def __iter__(self) -> Iterator[Batch]:
        for step, active in enumerate((self.sizes > 0).sum(dim=1).tolist()):
            inputs, targets = (table.index_select(0, self._rows[step, :active].ravel()) for table in self._tables)
            yield Batch(inputs, targets, self._shares[step, :active])


def _starts(lengths: np.ndarray) -> np.ndarray:
    starts: np.ndarray = lengths.cumsum() - lengths
    return starts
