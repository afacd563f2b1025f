"""A model's change as the server sends it: in few bits, or at a low rank.

Every client must come to the very same model. So applying a patch takes only whole-number products, which are exact
in any order, and single roundings, which are alike on any processor.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from fedcore.api.sections import Compression
from fedcore.api.tensors import Tensors, outline, widen
from fedcore.codecs import low_rank, packing

_RUN = 256
"""So many neighbouring entries share a scale."""
_PART = 1 << 18
"""So many entries are in float64 at once."""


class BadPatch(Exception):
    """The patch was not made for this model."""


@dataclass(frozen=True)
class Patch:
    whole: Tensors
    """New values, for the tensors that changed and are not coded."""
    coded: tuple[str, ...]
    words: Tensor
    """The packed whole numbers of each coded tensor in turn."""
    scales: Tensor

    @property
    def size(self) -> int:
        return sum(tensor.nbytes for tensor in (*self.whole.values(), self.words, self.scales))

    def without(self, names: Collection[str]) -> "Patch":
        return replace(self, whole={name: tensor for name, tensor in self.whole.items() if name not in names})


@dataclass(frozen=True)
class _Code:
    """How one tensor's change is written."""

    shape: tuple[int, ...]
    rank: int
    """With 0, entry by entry."""
    width: int

    @classmethod
    def of(cls, shape: tuple[int, ...], options: Compression | None) -> "_Code | None":
        # A mean of sketches has twice their rank.
        if options and options.rank and low_rank.gains(shape, 2 * options.rank):
            return cls(shape, 2 * options.rank, max(options.bits or 16, 8))
        return cls(shape, 0, options.bits) if options and options.bits else None

    @property
    def numbers(self) -> int:
        return self.rank * (self.shape[0] + math.prod(self.shape[1:])) if self.rank else math.prod(self.shape)

    @property
    def scales(self) -> int:
        return 2 if self.rank else -(-self.numbers // _RUN)

    def write(self, change: Tensor) -> tuple[Tensor, Tensor]:
        if self.rank:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(0)
                left, sizes, right = torch.svd_lowrank(change.flatten(1), self.rank + 4, niter=3)
            runs = [(factor * sizes.sqrt())[:, : self.rank].reshape(1, -1) for factor in (left, right)]
        else:
            runs = [pad(change.flatten(), (0, -self.numbers % _RUN)).reshape(-1, _RUN)]
        top = 2 ** (self.width - 1) - 1
        scales = [(run.abs().amax(dim=1, keepdim=True) / top).float() for run in runs]
        whole = [
            (run / scale).nan_to_num_(0.0).round_().clamp_(-top, top) for run, scale in zip(runs, scales, strict=True)
        ]
        return torch.cat([each.flatten().int() for each in whole])[: self.numbers], torch.cat(scales).flatten()

    def add(self, words: Tensor, scales: Tensor, flat: Tensor) -> None:
        """Adds the change to a flattened tensor, in place."""
        for start, change in self._parts(words, scales.double()):
            part = flat[start : start + len(change)]
            part.copy_(change.add_(part))

    def _parts(self, words: Tensor, scales: Tensor) -> Iterator[tuple[int, Tensor]]:
        if self.rank:
            left, right = self._unpack(words, 0, self.numbers).reshape(-1, self.rank).tensor_split([self.shape[0]])
            rows = max(_PART // len(right), 1)
            for row in range(0, len(left), rows):
                yield row * len(right), (left[row : row + rows] @ right.T).mul_(scales[0] * scales[1]).flatten()
            return
        for start in range(0, self.numbers, _PART):
            count = min(_PART, self.numbers - start)
            runs = pad(self._unpack(words, start, count), (0, -count % _RUN)).reshape(-1, _RUN)
            yield start, runs.mul_(scales[start // _RUN :][: len(runs), None]).flatten()[:count]

    def _unpack(self, words: Tensor, start: int, count: int) -> Tensor:
        own = words[packing.packed_length(start, self.width) :][: packing.packed_length(count, self.width)]
        return torch.from_numpy(packing.unpack(own.numpy().view(np.uint32), count, self.width)).double()


def make(model: Tensors, target: Tensors, large: Collection[str], options: Compression | None) -> Patch:
    """Takes `model` close to `target` in the `large` tensors, and all the way in the others."""
    whole, coded = {}, []
    words, scales = [np.empty(0, dtype=np.uint32)], [torch.empty(0)]
    for name, tensor in model.items():
        if torch.equal(tensor.to(target[name].dtype), target[name]):
            continue
        if name in large and (code := _Code.of(tuple(tensor.shape), options)):
            numbers, sizes = code.write(widen({name: target[name]})[name] - tensor)
            coded.append(name)
            words.append(packing.pack(numbers.numpy().view(np.uint32), code.width))
            scales.append(sizes)
        else:
            whole[name] = target[name].to(tensor.dtype)
    return Patch(whole, tuple(coded), torch.from_numpy(np.concatenate(words).view(np.int32)), torch.cat(scales))


def apply(model: Tensors, patch: Patch, options: Compression | None, *, in_place: bool = False) -> Tensors:
    """The next model, which shares the tensors that stay. A `BadPatch` has changed nothing."""
    codes = [_Code.of(tuple(model[name].shape), options) if name in model else None for name in patch.coded]
    usable = [code for code in codes if code]
    lengths = [packing.packed_length(code.numbers, code.width) for code in usable]
    scales = [code.scales for code in usable]
    expected = (torch.int32, (sum(lengths),), torch.float32, (sum(scales),))
    if None in codes or expected != (patch.words.dtype, patch.words.shape, patch.scales.dtype, patch.scales.shape):
        raise BadPatch
    if not outline(patch.whole).items() <= outline(model).items():
        raise BadPatch
    moved = dict(model)
    for name, tensor in patch.whole.items():
        moved[name] = model[name].copy_(tensor) if in_place else tensor
    for name, code, words, sizes in zip(
        patch.coded, usable, patch.words.split(lengths), patch.scales.split(scales), strict=True
    ):
        tensor = model[name].contiguous() if in_place else model[name].clone(memory_format=torch.contiguous_format)
        code.add(words, sizes, tensor.view(-1))
        moved[name] = model[name].copy_(tensor) if in_place else tensor
    return moved
