"""Notices when a client's data changes."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path


class Contents:
    """A hash of a file, or of a folder's files. They are read again only when a size or a time has moved."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._stamps: dict[str, tuple[int, ...]] | None = None
        self._digest = ""

    def digest(self) -> str:
        if (stamps := self._survey()) != self._stamps:
            state = hashlib.sha256()
            for name in sorted(stamps):
                state.update(os.fsencode(os.path.relpath(name, self._path)) + b"\0")
                # Whether a file can be read is for the client app to find.
                with suppress(OSError), Path(name).open("rb") as file:
                    state.update(hashlib.file_digest(file, "sha256").digest())
            self._stamps, self._digest = stamps, state.hexdigest()
        return self._digest

    def _survey(self) -> dict[str, tuple[int, ...]]:
        stamps: dict[str, tuple[int, ...]] = {}
        seen, waiting = set(), [self._path]
        while waiting:
            with suppress(OSError):
                status = (path := waiting.pop()).stat()
                if path.is_file():
                    stamps[str(path)] = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
                elif (real := path.resolve()) not in seen:
                    seen.add(real)
                    # A file manager leaves hidden files wherever its user looks.
                    waiting += sorted(entry for entry in path.iterdir() if not entry.name.startswith("."))
        return stamps
