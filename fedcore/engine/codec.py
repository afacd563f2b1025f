"""Turns messages and states into bytes and back: MessagePack for the structure, safetensors for the tensors."""

import dataclasses
import hashlib
import json
from functools import cache
from typing import Any, NamedTuple, TypeVar

import msgpack
import numpy as np
import safetensors.torch
import torch
from pydantic import ConfigDict, TypeAdapter, ValidationError
from safetensors import SafetensorError
from torch.utils.dlpack import from_dlpack

from fedcore.api.tensors import Bundle, Tensors

T = TypeVar("T")

_TENSOR = 1
_VIEWED = (torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.int8)
_SMALLEST_VIEW = 1 << 16
_LONGEST_HEADER = 100_000_000  # as in safetensors


class Malformed(Exception):
    """The bytes are not a value of the expected type. The message quotes none of them."""


class Encoded(NamedTuple):
    """Kept apart, so that gigabytes of tensors are not copied to put a few bytes in front."""

    head: bytes
    tensors: bytes | memoryview
    """A view, such as one of a mapped file, is decoded into tensors that share its memory."""

    @property
    def size(self) -> int:
        return len(self.head) + len(self.tensors)


def encode(value: object) -> Encoded:
    """`value` is made of dataclasses, dicts, tuples, tensors and scalars."""
    tensors: dict[str, torch.Tensor] = {}

    def plain(item: Any) -> Any:
        if not isinstance(item, torch.Tensor):
            return {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
        key = str(len(tensors))
        tensors[key] = item
        return msgpack.ExtType(_TENSOR, key.encode())

    head = msgpack.packb(value, default=plain)
    return Encoded(head, _join(tensors) if tensors else b"")


def _join(tensors: Tensors) -> bytes:
    """The safetensors format in one copy. The library makes two, which would set a server's peak memory."""
    return b"".join([_header(tensors), *map(_raw, tensors.values())])


def _split(data: bytes) -> Tensors:
    """An upload, the one message with a single vector of int32, is not copied. It must only be read."""
    start = 8 + int.from_bytes(data[:8], "little")
    count, rest = divmod(len(data) - start, 4)
    if count > 0 and not rest and data.startswith(_header({"0": torch.empty(count, dtype=torch.int32, device="meta")})):
        return {"0": from_dlpack(np.frombuffer(data, np.int32, offset=start))}
    return safetensors.torch.load(data)


def _views(data: memoryview) -> Tensors:
    """Only what `_join` would write is taken, so no tensor can overlap another or reach outside."""
    start = 8 + int.from_bytes(data[:8], "little")
    if start > _LONGEST_HEADER:
        raise ValueError
    dtypes = {_dtype_code(dtype): dtype for dtype in _VIEWED}
    entries = dict(json.loads(bytes(data[8:start])))
    if not all(entry["dtype"] in dtypes for entry in entries.values()):
        return _split(bytes(data))
    outlines = {
        name: torch.empty(entry["shape"], dtype=dtypes[entry["dtype"]], device="meta")
        for name, entry in entries.items()
    }
    sizes = [outline.nbytes for outline in outlines.values()]
    if data[:start] != _header(outlines) or start + sum(sizes) != len(data):
        raise ValueError
    tensors = {}
    for (name, outline), size in zip(outlines.items(), sizes, strict=True):
        part, start = np.frombuffer(data[start : start + size], np.uint8), start + size
        # A small tensor that is kept must not keep all the rest.
        if size < _SMALLEST_VIEW or part.ctypes.data % outline.itemsize:
            tensors[name] = torch.empty_like(outline, device="cpu")
            tensors[name].view(-1).view(torch.uint8).numpy()[:] = part
        else:
            tensors[name] = from_dlpack(part).view(outline.dtype).view(outline.shape)
    return tensors


def _header(tensors: Tensors) -> bytes:
    header, end = {}, 0
    for name, tensor in tensors.items():
        start, end = end, end + tensor.nbytes
        header[name] = {"dtype": _dtype_code(tensor.dtype), "shape": tensor.shape, "data_offsets": (start, end)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


@cache
def _dtype_code(dtype: torch.dtype) -> str:
    return str(safetensors.deserialize(safetensors.torch.save({"any": torch.empty(0, dtype=dtype)}))[0][1]["dtype"])


def _raw(tensor: torch.Tensor) -> memoryview:
    if not tensor.numel():
        return memoryview(b"")
    # A tensor of one entry counts as contiguous whatever its stride, which `view` would refuse.
    flat = tensor.detach().cpu().contiguous().as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8).numpy().data


def to_safetensors(tensors: Tensors, metadata: dict[str, str] | None = None) -> bytes:
    """safetensors refuses tensors that share memory or skip some, so those, and only those, are copied first."""
    separate, storages = {}, set()
    for name, given in tensors.items():
        tensor = given.detach().cpu().contiguous()
        if tensor.untyped_storage().data_ptr() in storages or tensor.untyped_storage().nbytes() != tensor.nbytes:
            tensor = tensor.clone()
        storages.add(tensor.untyped_storage().data_ptr())
        separate[name] = tensor
    return safetensors.torch.save(separate, metadata)


def decode(encoded: Encoded, kind: type[T]) -> T:
    return validate(unpack(encoded), kind)


def unpack(encoded: Encoded) -> Any:
    """Plain dicts, lists, scalars and tensors, not yet checked against any type."""
    try:
        data = encoded.tensors
        tensors = {} if not data else _views(data) if isinstance(data, memoryview) else _split(data)
        return msgpack.unpackb(encoded.head, ext_hook=lambda _, key: tensors.pop(key.decode()))
    except (ValueError, KeyError, TypeError, RuntimeError, SafetensorError, msgpack.UnpackException) as error:
        raise Malformed(f"it cannot be unpacked ({type(error).__name__})") from None


def validate(plain: Any, kind: type[T]) -> T:
    try:
        value: T = _adapter(kind).validate_python((plain,))[0]  # type: ignore[arg-type]
    except ValidationError as error:
        raise Malformed(f"it is no valid {kind.__name__} ({error.errors()[0]['type']})") from None
    return value


def fingerprint(bundle: Bundle) -> bytes:
    """SHA-256 of names, dtypes, shapes and values, whatever the order of the dicts."""
    state = hashlib.sha256()
    for group in sorted(bundle):
        state.update(msgpack.packb([group, len(bundle[group])]))
        for name, tensor in sorted(bundle[group].items()):
            state.update(msgpack.packb([name, str(tensor.dtype), list(tensor.shape)]))
            state.update(_raw(tensor))
    return state.digest()


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    # Inside a tuple, because pydantic passes a config on to a dataclass only from around it.
    return TypeAdapter(tuple[kind], config=ConfigDict(arbitrary_types_allowed=True, extra="forbid"))
