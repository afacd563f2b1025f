"""Writes that a crash or a full disk cannot leave half done."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from fedcore.api.errors import RunError
from fedcore.disk.access import hand_over, refuse_planted_links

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
            with _create(partial, mode) as file:
                yield file
                file.flush()
                sync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        _sync_folder(path.parent)


def make_folder(path: Path) -> None:
    """For its owner alone, and durably. So are any parents that are missing."""
    with writing(path):
        if not path.parent.exists():
            make_folder(path.parent)
        try:
            path.mkdir(mode=0o700)
            hand_over(path)
        except FileExistsError:
            if not path.is_dir():
                raise
        _sync_folder(path.parent)


def make_file(path: Path, mode: int = 0o600) -> None:
    """An empty file, unless there is one. Call it before a library makes the file, such as a lock or a database."""
    refuse_planted_links(path)
    with suppress(FileExistsError):
        _create(path, mode).close()


def sync(descriptor: int) -> None:
    """Returns once what was written would survive a power cut."""
    if sys.platform == "darwin":
        import fcntl

        try:
            # There fsync stops at the drive's cache.
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.ENOTTY, errno.EINVAL):  # As on a network share.
                raise
    os.fsync(descriptor)


def append_line(path: Path, line: str) -> None:
    with writing(path):
        make_file(path, 0o666)
        with path.open("ab") as file:
            file.write(line.encode() + b"\n")
            file.flush()
            sync(file.fileno())


@contextmanager
def writing(path: Path) -> Iterator[None]:
    refuse_planted_links(path)
    try:
        yield
    except OSError as error:
        cure = "Make room or fix the permissions, then start again; what was saved before is intact."
        raise RunError(f"{path}: cannot write ({error.strerror}).\n{cure}") from None


_BINARY: int = getattr(os, "O_BINARY", 0)


def _create(path: Path, mode: int) -> BinaryIO:
    file = os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | _BINARY, mode), "wb")
    try:
        hand_over(path, file.fileno())
    except OSError:
        file.close()
        raise
    return file


def _sync_folder(folder: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            sync(descriptor)
        finally:
            os.close(descriptor)
