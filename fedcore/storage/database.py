"""Versioned SQLite files, safe against crashes and against other processes."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from fedcore.api.errors import InputError, RunError

_BUSY_SECONDS = 30


@dataclass(frozen=True)
class Database:
    path: Path
    format: int
    cure: str
    """What to do when the file is missing or damaged."""

    def create(self, schema: str) -> None:
        """Does nothing to a database that exists."""
        with self._explained():
            self.path.touch(mode=0o600)
        with self._connect("BEGIN IMMEDIATE") as db:
            if db.execute("SELECT count(*) FROM sqlite_master").fetchone()[0] == 0:
                for statement in schema.split(";"):
                    db.execute(statement)
                db.execute(f"PRAGMA user_version = {self.format}")

    @contextmanager
    def transaction(self, *, write: bool = False) -> Iterator[sqlite3.Connection]:
        """A writer holds the lock from its first read, so what it checked still holds when it commits."""
        with self._connect("BEGIN IMMEDIATE" if write else "BEGIN") as db:
            version = db.execute("PRAGMA user_version").fetchone()[0]
            if version > self.format:
                raise InputError(
                    f"{self.path}: this file has format {version}, from a later release.\nUpgrade fedcore."
                )
            if version != self.format:
                raise InputError(f"{self.path}: this file is empty or damaged.\n{self.cure}")
            yield db

    @contextmanager
    def _connect(self, begin: str) -> Iterator[sqlite3.Connection]:
        if not self.path.is_file():
            raise InputError(f"{self.path}: this file is missing.\n{self.cure}")
        uri = f"{self.path.resolve().as_uri()}?mode=rw"
        with self._explained(), closing(sqlite3.connect(uri, _BUSY_SECONDS, isolation_level=None, uri=True)) as db:
            db.row_factory = sqlite3.Row
            db.execute("PRAGMA synchronous = EXTRA")
            db.execute(begin)
            yield db
            db.execute("COMMIT")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.DatabaseError, OSError) as error:
            # SQLite calls a missing table or column operational too, but gives it the generic code.
            generic = getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_ERROR
            if isinstance(error, sqlite3.OperationalError | OSError) and not generic:
                cure = "Make room or fix the permissions, then start again; what was saved before is intact."
                raise RunError(f"{self.path}: cannot use this file ({error}).\n{cure}") from None
            raise InputError(f"{self.path}: this file is damaged ({error}).\n{self.cure}") from None
