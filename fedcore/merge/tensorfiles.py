"""safetensors files, read and written in pieces. The library checks a file, but can only write one from memory."""

import json
import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fedcore.api.errors import InputError
from fedcore.codecs.tensorfile import Entry, header, raw
from fedcore.disk.files import replacing, writing

FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
INTEGERS = {"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8}
PIECE = 1 << 16
"""Values read at once."""

PICKLE_CURE = "Load it yourself if you trust it, and save it with safetensors.torch.save_model or save_pretrained."
_PICKLE_STARTS = (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")


@dataclass(frozen=True)
class Stored(Entry):
    """Where a tensor lies."""

    path: Path
    stamp: tuple[int, ...]
    start: int

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def pieces(self) -> Iterator[Tensor]:
        """Flat, and as bytes if the type is one that is never computed with."""
        dtype = (FLOATS | INTEGERS).get(self.dtype, torch.uint8)
        step = PIECE * dtype.itemsize
        try:
            with self.path.open("rb") as file:
                file.seek(self.start)
                for done in range(0, self.size, step):
                    piece = bytearray(min(step, self.size - done))
                    if file.readinto(piece) < len(piece) or _stamp(os.fstat(file.fileno())) != self.stamp:
                        raise InputError(f"{self.path}: this file changed during the merge.\nMerge again.")
                    yield torch.frombuffer(piece, dtype=dtype)
        except OSError as error:
            raise unreadable(self.path, error) from None


def read_header(path: Path) -> tuple[dict[str, Stored], dict[str, str]]:
    """The file's tensors and its metadata."""
    try:
        with path.open("rb") as file:
            stamp, opening = _stamp(os.fstat(file.fileno())), file.read(32)
            try:
                with safe_open(path, "pt", backend="pread") as checked:
                    metadata = checked.metadata() or {}
                    names = checked.keys()
            except SafetensorError:
                raise InputError(f"{path}: {_diagnose(opening)}") from None
            length = int.from_bytes(opening[:8], "little")
            file.seek(8)
            table = json.loads(file.read(length))
    except OSError as error:
        raise unreadable(path, error) from None
    tensors = {}
    for name in names:
        entry = table[name]
        start, end = entry["data_offsets"]
        tensors[name] = Stored(entry["dtype"], tuple(entry["shape"]), end - start, path, stamp, 8 + length + start)
    return tensors, metadata


def in_file_order(tensors: dict[str, Stored]) -> dict[str, Stored]:
    """The widest types go first, so that every tensor is aligned for readers that map the file."""
    return dict(sorted(tensors.items(), key=lambda item: (-item[1].size / max(item[1].count, 1), item[0])))


def write(path: Path, like: dict[str, Stored], metadata: dict[str, str], pieces: Iterable[Tensor]) -> None:
    """Afterwards `path` holds the pieces, as tensors of those types and shapes; after a failure, what it held."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path, writer=f".{os.getpid()}") as file:
        file.write(header(like, metadata))
        file.writelines(map(raw, pieces))


def unreadable(path: Path, error: OSError) -> InputError:
    return InputError(f"{path}: cannot read this ({error.strerror or error}).\nCheck the path and its permissions.")


def _diagnose(opening: bytes) -> str:
    if opening[8:9] == b"{":
        return "this safetensors file is cut off or damaged.\nCopy or download it again."
    if opening.startswith(_PICKLE_STARTS):
        return f"this is a pickle or a zip archive, which fedcore never opens.\n{PICKLE_CURE}"
    if opening.startswith(b"version https://git-lfs"):
        return "this is a Git LFS pointer, and not the model.\nRun git lfs pull in its repository."
    return "this is not a safetensors file.\nGive one, a run folder, or a Hugging Face model's folder."


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns
