"""Writes that a crash or a full disk cannot leave half done."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from fedcore.api.errors import RunError

PARTIAL = ".partial"


def replace_file(path: Path, *parts: bytes | memoryview, mode: int = 0o666) -> None:
    with replacing(path, mode) as file:
        file.writelines(parts)


@contextmanager
def replacing(path: Path, mode: int = 0o666, writer: str = "") -> Iterator[BinaryIO]:
    """Afterwards `path` durably holds what was written; after a failure, what it held before.

    Where no lock keeps a second process out, each must give a `writer` of its own.
    """
    partial = path.with_name(path.name + writer + PARTIAL)
    with writing(path):
        try:
            partial.unlink(missing_ok=True)
            with os.fdopen(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL | _BINARY, mode), "wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        _sync_folder(path.parent)


def make_folder(path: Path) -> None:
    """For its owner alone, and durably."""
    with writing(path):
        path.mkdir(mode=0o700, exist_ok=True)
        _sync_folder(path.parent)


def append_line(path: Path, line: str) -> None:
    with writing(path), path.open("ab") as file:
        file.write(line.encode() + b"\n")
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cure = "Make room or fix the permissions, then start again; what was saved before is intact."
        raise RunError(f"{path}: cannot write ({error.strerror}).\n{cure}") from None


_BINARY: int = getattr(os, "O_BINARY", 0)


def _sync_folder(folder: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
