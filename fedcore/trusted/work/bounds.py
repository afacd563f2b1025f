"""Checks indices and labels before a GPU's kernel sees them.

On the CPU a value out of range raises, and fails one example. On CUDA it trips an assert that fails every later call
of the process. The checks sit below torch's functions, so they hold for any app's layers and loss.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

ASSERTING = {"cuda", "xpu"}
"""The types of device whose kernels assert."""

Arguments = Mapping[str, Any]


def checked_on(device: torch.device) -> AbstractContextManager[object]:
    return CheckedBounds() if device.type in ASSERTING else nullcontext()  # type: ignore[no-untyped-call]


class CheckedBounds(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__.strip("_")
        if check := _CHECKS.get(name):
            defaults = {each.name: each.default_value for each in func._schema.arguments}
            if not check(defaults | dict(zip(defaults, args, strict=False)) | kwargs):
                raise IndexError(f"{name}: a label, index or probability is out of range")
        return func(*args, **kwargs)


def _within(values: Tensor, start: int, end: int, ignored: int | None = None) -> bool:
    # On the CPU, where not every device has these operations.
    values = values.cpu()
    fits = (values >= start) & (values < end)
    return bool((fits if ignored is None else fits | (values == ignored)).all())


def _length(tensor: Tensor, dim: int) -> int:
    return tensor.shape[dim] if tensor.dim() else 1


def _embedded(given: Arguments) -> bool:
    return _within(given["indices"], 0, len(given["weight"]))


def _classes(given: Arguments) -> bool:
    scores = given["self"]
    return _within(given["target"], 0, _length(scores, min(scores.dim() - 1, 1)), given.get("ignore_index"))


def _several_classes(given: Arguments) -> bool:
    return _within(given["target"], -1, _length(given["self"], -1))


def _along(given: Arguments) -> bool:
    return _within(given["index"], 0, _length(given["self"], given["dim"]))


def _along_from_either_end(given: Arguments) -> bool:
    length = _length(given["self"], given["dim"])
    return _within(given["index"], -length, length)


def _flat(given: Arguments) -> bool:
    return _within(given["index"], -given["self"].numel(), given["self"].numel())


def _subscripts(given: Arguments) -> bool:
    dim = 0
    for index in given["indices"]:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        if not (index is None or is_mask or _within(index, -given["self"].shape[dim], given["self"].shape[dim])):
            return False
        dim += index.dim() if is_mask else 1
    return True


def _probabilities(*names: str) -> Callable[[Arguments], bool]:
    def check(given: Arguments) -> bool:
        tensors = [given[name].cpu() for name in names if isinstance(given.get(name), Tensor)]
        return all(bool(((each >= 0) & (each <= 1)).all()) for each in tensors)

    return check


def _weights(given: Arguments) -> bool:
    weights = given["self"].cpu()
    return bool((weights >= 0).all() and weights.isfinite().all() and (weights.sum(dim=-1) > 0).all())


_CHECKS: dict[str, Callable[[Arguments], bool]] = {
    **dict.fromkeys(["embedding", "embedding_bag", "embedding_bag_forward_only"], _embedded),
    **dict.fromkeys(["nll_loss_forward", "nll_loss2d_forward", "multi_margin_loss"], _classes),
    **dict.fromkeys(["gather", "scatter", "scatter_add", "scatter_reduce"], _along),
    **dict.fromkeys(["index_select", "index_add", "index_copy", "index_reduce"], _along),
    **dict.fromkeys(["index", "index_put", "index_put_impl"], _subscripts),
    **dict.fromkeys(["take", "put"], _flat),
    "index_fill": _along_from_either_end,
    "multilabel_margin_loss_forward": _several_classes,
    "binary_cross_entropy": _probabilities("self", "target"),
    "multinomial": _weights,
    "poisson": lambda given: bool((given["self"].cpu() >= 0).all()),
    "bernoulli": lambda given: _probabilities("p" if "p" in given else "self")(given),
    "assert_async": lambda given: bool(given["self"].cpu()),
}
