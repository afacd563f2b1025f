"""Keeps a second process out of a folder. A lock goes with its process, however that ends."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from fedcore.api.errors import InputError
from fedcore.disk.access import refuse_planted_links
from fedcore.disk.files import make_file

LOCK = ".lock"


@contextmanager
def locked(out: Path, if_in_use: str) -> Iterator[None]:
    """Makes and holds the folder that a command's --out names."""
    lock = FileLock(out / LOCK)
    refuse_planted_links(out)
    try:
        out.mkdir(parents=True, exist_ok=True)
        make_file(out / LOCK, 0o644)
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(f"{out}: {if_in_use}") from None
    except OSError as error:
        raise InputError(f"{out}: cannot write here ({error.strerror}).\nChoose another --out.") from None
    try:
        yield
    finally:
        lock.release()
