"""A client's examples: batches of them, and their split into training and test rows."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset, default_collate

from fedcore.api.app import ClientApp, Data
from fedcore.api.errors import PluginError, blame
from fedcore.api.options import overrides
from fedcore.api.randomness import derive_seed

_HASH_BATCH = 256


@dataclass(frozen=True)
class Examples:
    """Some of a data set's examples."""

    source: Dataset[Any]
    rows: Tensor
    units: Sequence[str] | None = None
    """Whose each row of `source` is. With None, each row is its own unit of privacy."""
    opaque: bool = False
    """The app keeps its data to itself: `source` is for its own hooks alone, and counts as one row."""

    def __len__(self) -> int:
        return self.rows.shape[0]

    def select(self, positions: Tensor) -> "Examples":
        return Examples(self.source, self.rows[positions], self.units, self.opaque)

    def batch(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        rows = self.rows[positions]
        if type(self.source) is TensorDataset:
            inputs, targets = (tensor.index_select(0, rows) for tensor in self.source.tensors)
        else:
            inputs, targets = default_collate([self.source[row] for row in rows.tolist()])
        return inputs, targets

    def batches(self, size: int) -> Iterator[tuple[Tensor, Tensor]]:
        return (self.batch(positions) for positions in torch.arange(len(self)).split(size) if len(positions))

    @cached_property
    def by_unit(self) -> list[list[int]]:
        """The positions of each unit's examples."""
        groups: dict[str | int, list[int]] = {}
        for position, row in enumerate(self.rows.tolist()):
            groups.setdefault(row if self.units is None else self.units[row], []).append(position)
        return list(groups.values())

    @property
    def unit_count(self) -> int:
        return len(self) if self.units is None else len(self.by_unit)

    def unit_batch(self, units: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """The chosen units' inputs and targets, and each row's unit if they can have several."""
        if self.units is None:
            return *self.batch(units), None
        groups = [self.by_unit[unit] for unit in units.tolist()]
        owners = torch.tensor([owner for owner, group in enumerate(groups) for _ in group])
        return *self.batch(torch.tensor([position for group in groups for position in group])), owners


@dataclass(frozen=True)
class Split:
    train: Examples
    test: Examples


def pooled(parts: Sequence[Examples]) -> Examples:
    """All their examples, in order, each as its own unit."""
    sources = {id(part.source): part.source for part in parts}
    if len(sources) == 1:
        return Examples(parts[0].source, torch.cat([part.rows for part in parts]))
    tables = [source.tensors for source in sources.values() if type(source) is TensorDataset]
    whole: Dataset[Any]
    if len(tables) == len(sources):
        whole, lengths = TensorDataset(*map(torch.cat, zip(*tables, strict=True))), [t[0].shape[0] for t in tables]
    else:
        whole, lengths = ConcatDataset(sources.values()), [len(source) for source in sources.values()]  # type: ignore[arg-type]
    starts = dict(zip(sources, accumulate(lengths, initial=0), strict=False))
    offsets = np.repeat([starts[id(part.source)] for part in parts], [len(part) for part in parts])
    return Examples(whole, torch.cat([part.rows for part in parts]) + torch.from_numpy(offsets))


def load(app: ClientApp, path: Path) -> tuple[Examples, Sequence[str]]:
    """A client's examples, and the app's notes on them."""
    with blame(app, "load"):
        return unpack(app, app.load(path))


def unpack(app: ClientApp, loaded: Any) -> tuple[Examples, Sequence[str]]:
    if overrides(app, "evaluate"):
        return Examples(loaded, torch.arange(1), opaque=True), ()
    data = loaded if isinstance(loaded, Data) else Data(loaded)
    if not (isinstance(data.examples, Sized) and hasattr(data.examples, "__getitem__")):
        raise PluginError(app, "load", f"gave {type(data.examples).__name__}. Return a Dataset that has a length.")
    count = len(data.examples)
    if data.units is not None and len(data.units) != count:
        raise PluginError(app, "load", f"gave {len(data.units)} units for {count} examples. Give one for each.")
    if count and not (isinstance(first := data.examples[0], tuple | list) and len(first) == 2):
        raise PluginError(app, "load", "gave examples that are not pairs. Make each one (input, target).")
    source: Any = data.examples
    rows = torch.arange(count)
    while type(source) is Subset and data.units is None:
        source, rows = source.dataset, torch.as_tensor(source.indices, dtype=torch.int64)[rows]
    examples = Examples(source, rows, data.units)
    if count and not all(isinstance(part, Tensor) for part in examples.batch(torch.arange(1))):
        raise PluginError(app, "load", "gave an input or a target that is no tensor, array or number. Convert it.")
    return examples, data.notes


def split(examples: Examples, test_fraction: float, seed: int, client: str) -> Split:
    return split_each({client: examples}, test_fraction, seed)[client]


def split_each(clients: Mapping[str, Examples], test_fraction: float, seed: int) -> dict[str, Split]:
    """Decides each unit's side from a hash of that unit alone, so that adding one moves no other.

    Copies of one row are told apart by their number: one more copy adds one hash and changes none.
    """
    tested = {name: each for name, each in clients.items() if test_fraction and len(each) and not each.opaque}
    splits = _tested(tested, test_fraction, seed) if tested else {}
    none = torch.arange(0)
    return {
        name: splits.get(name) or Split(each, each if each.opaque else Examples(each.source, none, each.units))
        for name, each in clients.items()
    }


def _tested(clients: Mapping[str, Examples], test_fraction: float, seed: int) -> dict[str, Split]:
    """Every call to torch serves all the clients, of whom there may be a million."""
    hashes = contents_of(each for each in clients.values() if each.units is None)
    is_test, trains, tests = bytearray(), [], []
    for name, each in clients.items():
        salt = derive_seed(seed, "split", name).to_bytes(8)
        draws = (hashlib.blake2b(key, digest_size=8, salt=salt).digest() for key in _keys(each, hashes))
        sides = [int.from_bytes(draw) < test_fraction * 2**64 for draw in draws]
        is_test.extend(sides)
        trains.append(sides.count(False))
        tests.append(sides.count(True))
    rows, mask = torch.cat([each.rows for each in clients.values()]), torch.frombuffer(is_test, dtype=torch.bool)
    parts = zip(clients.items(), rows[~mask].split(trains), rows[mask].split(tests), strict=True)
    return {
        name: Split(Examples(each.source, train, each.units), Examples(each.source, test, each.units))
        for (name, each), train, test in parts
    }


def contents_of(parts: Iterable[Examples]) -> Iterator[bytes]:
    """The `contents` of one after another. Those that share a table are read together."""
    for _, group in groupby(parts, lambda part: id(part.source)):
        sharers = list(group)
        is_table = type(sharers[0].source) is TensorDataset and not sharers[0].opaque
        for part in [pooled(sharers)] if is_table else sharers:
            yield from contents(part)


def contents(examples: Examples) -> Iterator[bytes]:
    """A hash of each example's input and target."""
    if examples.opaque:
        return
    if type(examples.source) is not TensorDataset:
        examples = Examples(_Steady(examples.source), examples.rows)
    for batch in examples.batches(_HASH_BATCH):
        flat = [part.detach().reshape(len(part), -1).contiguous().view(torch.uint8) for part in batch]
        yield from (hashlib.blake2b(row, digest_size=16).digest() for row in torch.cat(flat, dim=1).numpy())


class _Steady(Dataset[Any]):
    """Gives a data set that augments its examples at random the same draws for each, every time."""

    def __init__(self, source: Dataset[Any]) -> None:
        self._source = source

    def __getitem__(self, row: int) -> Any:
        before = torch.get_rng_state()
        torch.default_generator.manual_seed(0)
        try:
            return self._source[row]
        finally:
            torch.set_rng_state(before)


def _keys(examples: Examples, hashes: Iterator[bytes]) -> Iterator[bytes]:
    """Examples without units take their own from the front of `hashes`."""
    if examples.units is not None:
        yield from (str(examples.units[row]).encode() for row in examples.rows.tolist())
        return
    copies: dict[bytes, int] = {}
    for content in islice(hashes, len(examples)):
        copies[content] = copies.get(content, 0) + 1
        yield content + copies[content].to_bytes(8)
