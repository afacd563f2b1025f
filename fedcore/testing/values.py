"""Looks into what a hook takes and returns: tensors, inside any dicts, sequences and dataclasses."""

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass

import torch
from torch import Tensor


def leaves(value: object, place: str = "") -> Iterator[tuple[str, object]]:
    """Each tensor, number and text, with the expression that reaches it."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from leaves(item, f'{place}["{key}"]' if place else str(key))
    elif isinstance(value, list | tuple):
        for number, item in enumerate(value):
            yield from leaves(item, f"{place}[{number}]")
    elif is_dataclass(value):
        for field in fields(value):
            yield from leaves(getattr(value, field.name), f"{place}.{field.name}")
    elif isinstance(value, Tensor | float | int | str):
        yield place, value


def difference(first: object, second: object) -> str | None:
    """The first place at which the two differ at all."""
    ours, theirs = dict(leaves(first)), dict(leaves(second))
    return next((place for place in ours | theirs if not _same(ours.get(place), theirs.get(place))), None)


def _same(first: object, second: object) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        if (first.shape, first.dtype) != (second.shape, second.dtype):
            return False
        return torch.allclose(first, second, rtol=0, atol=0, equal_nan=True)
    return type(first) is type(second) and repr(first) == repr(second)
