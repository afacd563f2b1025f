"""Looks through `Subset` and `ConcatDataset`, to the records that a data set's examples come from."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from fedcore.training.forms import Form, form_of


def first_copies(source: Any, rows: Tensor) -> Tensor | None:
    """For each row of `source`, the first that comes from the same record. None if none of `rows` is a copy."""
    if not isinstance(source, Subset | ConcatDataset):
        return None if len(rows.unique()) == len(rows) else torch.arange(len(source))
    records = _records(source, {})
    if len(records[rows].unique()) == len(rows):
        return None
    _, firsts, which = np.unique(records.numpy(), return_index=True, return_inverse=True)
    return torch.from_numpy(firsts[which])


def stated_form(source: Any) -> Form | None:
    """The examples' form, if the data set has one even when it has no rows."""
    if type(source) is TensorDataset:
        return form_of(source.tensors) if len(source.tensors) == 2 else None
    if type(source) is Subset:
        return stated_form(source.dataset)
    forms = {stated_form(part) for part in source.datasets} if type(source) is ConcatDataset else set()
    return forms.pop() if len(forms) == 1 else None


def _records(source: Any, numbered: dict[object, int]) -> Tensor:
    """A number for each example's record. `numbered` has the underlying data sets seen so far."""
    if isinstance(source, Subset) and len(source.indices) == len(source):
        return _records(source.dataset, numbered)[torch.as_tensor(source.indices, dtype=torch.int64)]
    if isinstance(source, ConcatDataset) and source.cumulative_sizes[-1] == len(source):
        return torch.cat([_records(part, numbered) for part in source.datasets])
    key = tuple(map(id, source.tensors)) if type(source) is TensorDataset else id(source)
    return (numbered.setdefault(key, len(numbered)) << 40) + torch.arange(len(source))
