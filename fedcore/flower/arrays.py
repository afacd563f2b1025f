"""Flower's named arrays, held in a module that fedcore can train."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt
from torch import nn

from fedcore.api.errors import InputError
from fedcore.api.options import Options

Arrays = dict[str, NDArray[Any]]
Dtype = Literal["float16", "float32", "float64", "bool", "uint8", "int8", "int16", "int32", "int64"]

MOST_NUMBERS = 2**31
_RUNNING_STATISTICS = ("running_mean", "running_var")


class Slot(Options):
    """One of the model's arrays, without its values. fedcore fills these in."""

    name: Annotated[str, Field(pattern=r"^[^.]+(\.[^.]+)*$", max_length=500, description="Its key in the record.")]
    dtype: Dtype = Field(description="Its type.")
    shape: tuple[NonNegativeInt, ...] = Field(max_length=16, description="Its shape.")


class Layer(nn.Module):
    """Holds arrays under their dotted names, so that a saved model loads into the project's own."""

    track_running_stats = False


def outline(arrays: Arrays) -> list[Slot]:
    for name, array in arrays.items():
        # Whole numbers stay with each client, which knows only their shape.
        if array.dtype.name not in get_args(Dtype) or (array.dtype.kind != "f" and array.any()):
            raise InputError(
                f"the array {name!r} holds {array.dtype.name} values, which a job cannot average.\n"
                "Send floating-point arrays only, or use `fedcore flower run`."
            )
    if not any(array.dtype.kind == "f" for array in arrays.values()):
        raise InputError("the first training message has no floating-point array.\nGive the strategy a first model.")
    return [Slot.model_validate({"name": name, "dtype": a.dtype.name, "shape": a.shape}) for name, a in arrays.items()]


def size(slots: Sequence[Slot]) -> int:
    return sum(math.prod(slot.shape) for slot in slots)


def blank_model(slots: Sequence[Slot]) -> nn.Module:
    """Its weights are NaN until they are written, so that it can never pass for a first model."""
    model = Layer()
    for slot in slots:
        *path, leaf = slot.name.split(".")
        layer: Any = model
        # Torch's own setters refuse a name that a module already has, such as "float" or "training".
        for part in path:
            layer = layer._modules.setdefault(part, Layer())
        tensor = torch.zeros(slot.shape, dtype=getattr(torch, slot.dtype))
        if not tensor.is_floating_point():
            layer._buffers[leaf] = tensor
        elif leaf in _RUNNING_STATISTICS:
            layer._buffers[leaf], layer.track_running_stats = tensor.fill_(math.nan), True
        else:
            layer._parameters[leaf] = nn.Parameter(tensor.fill_(math.nan))
    return model


def read(model: nn.Module, slots: Sequence[Slot]) -> Arrays:
    """In the ServerApp's order, by which a NumPyClient tells them apart."""
    tensors = model.state_dict()
    return {slot.name: tensors[slot.name].cpu().numpy() for slot in slots}


def write(model: nn.Module, arrays: Mapping[str, NDArray[Any]], sender: str) -> None:
    tensors = model.state_dict()
    cure = "A job averages one fixed set of arrays: send back those that were received."
    if odd := sorted(arrays.keys() ^ tensors.keys()):
        raise InputError(f"{sender} {'added' if odd[0] in arrays else 'left out'} the array {odd[0]!r}.\n{cure}")
    for name, tensor in tensors.items():
        if (array := arrays[name]).shape != tensor.shape or array.dtype.kind not in "fiub":
            found = f"{array.dtype.name} of shape {array.shape}"
            raise InputError(f"{sender} gave {name!r} as {found}, not numbers of shape {tuple(tensor.shape)}.\n{cure}")
        tensor.copy_(torch.from_numpy(np.array(array, dtype=array.dtype.newbyteorder("="))))
