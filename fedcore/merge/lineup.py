"""Models side by side: checks that they match, and reads the same piece of each."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from fedcore.api.errors import InputError
from fedcore.merge.sources import Source
from fedcore.merge.tensorfiles import FLOATS, INTEGERS, Stored

Kind = Literal["weight", "statistic", "counter", "fixed"]

_STATISTICS = ("running_mean", "running_var", "moving_mean", "moving_variance")


@dataclass(frozen=True)
class Lineup:
    models: list[Source]
    base: Source | None

    def __post_init__(self) -> None:
        first = self.models[0]
        for other in self.sources:
            _require_match(first, other)
        for model in self.models:
            _require_match(model, first)

    @property
    def sources(self) -> list[Source]:
        """The base comes first, if there is one."""
        return [self.base, *self.models] if self.base else self.models

    @property
    def tensors(self) -> dict[str, Stored]:
        return self.models[0].tensors

    def kind(self, name: str) -> Kind:
        tensor = self.tensors[name]
        if tensor.dtype in FLOATS:
            return "statistic" if name.endswith(_STATISTICS) else "weight"
        return "counter" if tensor.dtype in INTEGERS and tensor.count == 1 else "fixed"

    def names(self, *kinds: Kind) -> list[str]:
        return sorted(name for name in self.tensors if self.kind(name) in kinds)

    def pieces(self, name: str) -> Iterator[Tensor]:
        """Each has a row for each of the sources."""
        for rows in zip(*(source.tensors[name].pieces() for source in self.sources), strict=True):
            yield torch.stack(rows)


def finite(piece: Tensor) -> Tensor:
    """In float64, with 0 for the infinities of a mask."""
    return piece.double().nan_to_num(posinf=0, neginf=0)


def _require_match(one: Source, other: Source) -> None:
    """`other` must have every tensor of `one`."""
    cure = "Merge models of one architecture, saved in the same way."
    for name, ours in sorted(one.tensors.items()):
        if (theirs := other.tensors.get(name)) is None:
            raise InputError(f'{other.path} has no tensor "{name}", and {one.path} has.\n{cure}')
        if ours.shape != theirs.shape:
            shapes = f"{list(ours.shape)} in {one.path}, and {list(theirs.shape)} in {other.path}"
            raise InputError(f'"{name}" has the shape {shapes}.\n{cure}')
        if ours.dtype != theirs.dtype:
            types = f"{ours.dtype} in {one.path}, and {theirs.dtype} in {other.path}"
            raise InputError(f'"{name}" has the type {types}.\nConvert one model to the other\'s type.')
