"""Some rows of a data set, their units of privacy, and batches of them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, TensorDataset, default_collate

from fedcore.api.errors import InputError
from fedcore.training.forms import Batch, Form, alone, form_of, joined
from fedcore.trusted.examples.hashing import Steady, digests
from fedcore.trusted.examples.origins import stated_form

_HASH_BATCH = 256


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What else is known of a data set. Every selection of its rows shares one."""

    keys: Sequence[bytes] | None = None
    """For each row of the source: what decides its side of the split, in place of its contents."""
    first_copies: Tensor | None = None
    """For each row of the source: the first that comes from the same record. None if no record is used twice."""
    random: Sequence[int] = ()
    """The rows of the source that are not scored, because the data set draws them at random."""
    is_steady: bool = True
    """Whether its examples were the same each time that they were hashed."""
    form: Form | None = None
    like: Batch | None = None
    """The app's own made-up example."""
    augment: Callable[[Tensor], Tensor] | None = None
    excluded: Mapping[str, int] = field(default_factory=dict)
    filtered: int | None = None
    """These two are as in `Data`."""


@dataclass(frozen=True)
class Examples:
    """Some of a data set's examples."""

    source: Dataset[Any]
    rows: Tensor
    units: Sequence[str] | None = None
    """Whose each row of `source` is. With None, each record is its own unit of privacy."""
    opaque: bool = False
    """The app keeps its data to itself: `source` is for its own hooks alone, and counts as one row."""
    traits: Traits = Traits()

    def __len__(self) -> int:
        return self.rows.shape[0]

    @property
    def form(self) -> Form | None:
        """None if only a record could show it."""
        return None if self.opaque else self.traits.form or stated_form(self.source)

    def at(self, rows: Tensor) -> "Examples":
        """Other rows of the same source."""
        return Examples(self.source, rows, self.units, self.opaque, self.traits)

    def select(self, positions: Tensor) -> "Examples":
        return self.at(self.rows[positions])

    def with_traits(self, **changes: Any) -> "Examples":
        return replace(self, traits=replace(self.traits, **changes))

    def batch(self, positions: Tensor) -> Batch:
        rows = self.rows[positions]
        if type(self.source) is TensorDataset:
            inputs, targets = (tensor.index_select(0, rows) for tensor in self.source.tensors)
        else:
            inputs, targets = default_collate([self.source[row] for row in rows.tolist()])
        return inputs, targets

    def batches(self, size: int) -> Iterator[Batch]:
        """They are of even size: a last one of a single example would break a BatchNorm that keeps no statistics."""
        return map(self.batch, torch.arange(len(self)).tensor_split(-(-len(self) // size)) if len(self) else ())

    def augmented(self, inputs: Tensor) -> Tensor:
        """A batch's inputs as training sees them. `augment` is given one at a time, so it cannot mix them."""
        if self.traits.augment is None:
            return inputs
        changed = [torch.as_tensor(self.traits.augment(each)) for each in inputs]
        for each in changed:
            if (each.shape, each.dtype) != (inputs.shape[1:], inputs.dtype):
                raise InputError(
                    f"Data.augment: made {each.dtype} {tuple(each.shape)} of {inputs.dtype} {tuple(inputs.shape[1:])}."
                    "\nKeep the input's type and shape, since test examples reach the model without it."
                )
        return torch.stack(changed)

    @cached_property
    def records(self) -> list[int]:
        """For each example, the row of `source` that stands for its record."""
        copies = self.traits.first_copies
        return (self.rows if copies is None else copies[self.rows]).tolist()

    @cached_property
    def by_unit(self) -> list[list[int]]:
        """The positions of each unit's examples."""
        groups: dict[str | int, list[int]] = {}
        for position, row in enumerate(self.records):
            groups.setdefault(row if self.units is None else str(self.units[row]), []).append(position)
        return list(groups.values())

    @cached_property
    def owners(self) -> Tensor:
        """Each example's unit, numbered from 0."""
        owners = np.empty(len(self), np.int64)
        for owner, positions in enumerate(self.by_unit):
            owners[positions] = owner
        return torch.from_numpy(owners)

    @property
    def unit_count(self) -> int:
        return len(self) if self.units is None and self.traits.first_copies is None else len(self.by_unit)

    def unit_batch(self, units: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """The chosen units' inputs and targets, and each row's unit if they can have several.

        Without `units`, a record's first copy stands for them all.
        """
        positions, owners = units, None
        if self.units is not None:
            groups = [self.by_unit[unit] for unit in units.tolist()]
            owners = torch.tensor([owner for owner, group in enumerate(groups) for _ in group])
            positions = torch.tensor([position for group in groups for position in group])
        elif self.traits.first_copies is not None:
            positions = torch.tensor([self.by_unit[unit][0] for unit in units.tolist()])
        if type(self.source) is TensorDataset:
            return *self.batch(positions), owners
        batch = joined([alone(self.source[row]) for row in self.rows[positions].tolist()])
        if self.form not in (None, form_of(batch)):
            raise ValueError("the examples differ in shape or type")
        return *batch, owners


@dataclass(frozen=True)
class Split:
    train: Examples
    test: Examples


def nothing() -> Examples:
    """No rows, and no known form."""
    return Examples(TensorDataset(), torch.arange(0))


def pooled(parts: Sequence[Examples]) -> Examples:
    """All their examples, in order, each as its own unit. They are augmented as the first part is."""
    sources, traits = {id(part.source): part.source for part in parts}, Traits(augment=parts[0].traits.augment)
    if len(sources) == 1:
        return Examples(parts[0].source, torch.cat([part.rows for part in parts]), traits=traits)
    tables = [source.tensors for source in sources.values() if type(source) is TensorDataset]
    whole: Dataset[Any]
    if len(tables) == len(sources):
        whole, lengths = TensorDataset(*map(torch.cat, zip(*tables, strict=True))), [t[0].shape[0] for t in tables]
    else:
        whole, lengths = ConcatDataset(sources.values()), [len(source) for source in sources.values()]  # type: ignore[arg-type]
    starts = dict(zip(sources, accumulate(lengths, initial=0), strict=False))
    offsets = np.repeat([starts[id(part.source)] for part in parts], [len(part) for part in parts])
    return Examples(whole, torch.cat([part.rows for part in parts]) + torch.from_numpy(offsets), traits=traits)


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
        examples = Examples(Steady(examples.source), examples.rows)
    for batch in examples.batches(_HASH_BATCH):
        yield from digests(batch)
