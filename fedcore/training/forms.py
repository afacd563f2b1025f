"""An example's form, which is the shapes and types of its input and target, and made-up examples of a form."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils.data import default_collate

Batch = tuple[Tensor, Tensor]
Form = tuple[tuple[torch.Size, torch.dtype], ...]


class Rows(Protocol):
    """A client's examples, as training sees them."""

    def __len__(self) -> int: ...

    def batch(self, positions: Tensor) -> Batch: ...

    def batches(self, size: int) -> Iterator[Batch]: ...

    def augmented(self, inputs: Tensor) -> Tensor: ...


def form_of(batch: Sequence[Tensor]) -> Form:
    return tuple((part.shape[1:], part.dtype) for part in batch)


def alone(example: Any) -> Batch:
    """A batch of one."""
    parts = default_collate([example]) if isinstance(example, tuple | list) else []
    if len(parts) != 2 or not all(isinstance(part, Tensor) for part in parts):
        raise TypeError("an example is no pair of tensors, arrays or numbers")
    return parts[0], parts[1]


def joined(batches: Sequence[Batch]) -> Batch:
    """Unlike torch's own collation it converts nothing, so that one example cannot change the type of another."""
    if len({form_of(batch) for batch in batches}) > 1:
        raise ValueError("the examples differ in shape or type")
    inputs, targets = map(torch.cat, zip(*batches, strict=True))
    return inputs, targets


def zeros_and_ones(form: Form, rows: int) -> Batch:
    """Nearly any app accepts them. They are drawn from torch's generator."""
    inputs, targets = (torch.randint(2, (rows, *shape)).to(dtype) for shape, dtype in form)
    return inputs, targets
