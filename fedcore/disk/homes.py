"""What the server's folder and a client's have in common: private files, small JSON records and a lock."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout
from pydantic import ConfigDict, TypeAdapter

from fedcore.api.errors import InputError, refuse_later
from fedcore.disk.access import refuse_planted_links
from fedcore.disk.files import PARTIAL, make_file, make_folder, replace_file, writing
from fedcore.disk.locks import LOCK

T = TypeVar("T")


JOB, SUMMARY = "job.toml", "summary.json"
"""In a run's folder, on the server and on each client."""


class Home:
    """A folder that only its owner may read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            (path / LOCK).stat()
        except PermissionError:
            raise InputError(f"{path}: this folder is another user's.\nRun the command as its owner.") from None
        except OSError:
            pass

    def holds_only(self, names: set[str]) -> bool:
        """Whether the folder is missing, or holds nothing but these and what a crash may leave."""
        if not self.path.exists():
            return True
        return self.path.is_dir() and all(
            entry.name.removesuffix(PARTIAL) in {*names, LOCK} for entry in self.path.iterdir()
        )

    def write(self, name: str, content: bytes | memoryview) -> None:
        path = self.path / name
        with writing(path):
            if not path.parent.is_dir():
                make_folder(path.parent)
        replace_file(path, content, mode=0o600)

    def read(self, name: str, cure: str) -> bytes:
        try:
            return (self.path / name).read_bytes()
        except OSError as error:
            raise InputError(f"{self.path / name}: cannot read this file ({error.strerror}).\n{cure}") from None

    def write_record(self, name: str, record: Any) -> None:
        fields = {"format": format_of(type(record))} | asdict(record)
        self.write(name, json.dumps(fields, indent=2, ensure_ascii=False).encode() + b"\n")

    def read_record(self, name: str, kind: type[T], cure: str) -> T:
        """A kind's `migrations` take the fields of each earlier format, from 1 on, to those of the next."""
        try:
            fields = json.loads(self.read(name, cure))
            if (version := fields.pop("format")) not in range(1, format_of(kind) + 1):
                refuse_later(self.path / name, version, format_of(kind))
                raise ValueError("no such format")
            for migrate in getattr(kind, "migrations", ())[version - 1 :]:
                fields = migrate(fields)
            record: T = _adapter(kind).validate_python((fields,))[0]  # type: ignore[arg-type]
            return record
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise InputError(f"{self.path / name}: this file is damaged.\n{cure}") from None

    def find_record(self, name: str, kind: type[T], cure: str) -> T | None:
        """None if there is no such file, even if another process has only just deleted it."""
        try:
            return self.read_record(name, kind, cure)
        except InputError as error:
            if isinstance(error.__context__, FileNotFoundError):
                return None
            raise

    @contextmanager
    def running(self, role: str) -> Iterator[None]:
        """Keeps a second process out. The lock goes with the process, however that ends."""
        lock = FileLock(self.path / LOCK, mode=0o600)
        try:
            # Long enough to outwait another command's `is_running`.
            with writing(self.path), _refusing(f"{self.path}: this {role} is running already.\nStop it first."):
                make_file(self.path / LOCK)
                lock.acquire(timeout=1)
            yield
        finally:
            lock.release()

    def is_running(self) -> bool:
        # A lock file made by an administrator's command would keep the folder's owner out.
        if not (self.path / LOCK).exists():
            return False
        refuse_planted_links(self.path / LOCK)  # Taking a lock empties its file.
        try:
            with FileLock(self.path / LOCK, mode=0o600).acquire(blocking=False):
                return False
        except Timeout:
            return True


def format_of(kind: type) -> int:
    return 1 + len(getattr(kind, "migrations", ()))


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    # Inside a tuple, because pydantic passes a config on to a dataclass only from around it.
    return TypeAdapter(tuple[kind], config=ConfigDict(extra="forbid"))


@contextmanager
def _refusing(message: str) -> Iterator[None]:
    try:
        yield
    except Timeout:
        raise InputError(message) from None
