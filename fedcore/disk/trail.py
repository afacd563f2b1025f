"""The audit trail: an append-only file of events, in which each line's hash covers all the lines before it.

A second file holds the head, which is the last line's number and hash, so that a cut-off end shows too. The head is
written after its line, so a crash can leave it behind the trail and never ahead.
"""

import hashlib
import io
import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from filelock import FileLock, Timeout

from fedcore.api.errors import InputError, RunError, refuse_later
from fedcore.disk.access import refuse_planted_links
from fedcore.disk.files import make_file, replace_file, sync, writing

FORMAT = 1
TRAIL, HEAD, TRAIL_LOCK = "trail.jsonl", "trail.head", ".trail.lock"

Event = dict[str, Any]

_BUSY_SECONDS = 30
_BLOCK = 4096
_LINE = re.compile(rb'(\{"number":([1-9]\d{0,17}),.*),"hash":"([0-9a-f]{64})"\}\n')
_RESERVED = {"number", "time", "event", "hash"}


class Head(NamedTuple):
    number: int = 0
    hash: str = "0" * 64


@dataclass(frozen=True)
class Inspection:
    events: list[Event]
    """All that can be read, oldest first."""
    breaks: list[str]
    """Where the chain does not hold, in words."""
    head: Head


class Trail:
    """Any number of processes and threads may use one folder's trail at once."""

    def __init__(self, folder: Path) -> None:
        self.path, self._head_path, self._lock_path = folder / TRAIL, folder / HEAD, folder / TRAIL_LOCK

    def append(self, event: str, /, **fields: object) -> None:
        """The event is durable when this returns. Otherwise it raises `RunError`, and the trail is as it was.

        A field is anything that JSON holds; bytes become hexadecimal, and None is left out. It must never be a
        patient's value, or the text of an error or of `Refusal.detail`, which may quote one: give a code.

        `run` is a run's whole id, `job` a job's name, `id` its id in the queue, `client` a client's name, `terms` the
        hash that an owner's answer is tied to, and `by` the `account()` of whoever acted.

        | Side | Event | Fields |
        |---|---|---|
        | Both | trail_began | format; late, if the folder is older than its trail |
        | | head_lost | |
        | | moved | address, by |
        | Server | invited | client, uses, expires, by |
        | | enrolled | client, identity |
        | | renewed | client |
        | | revoked | client, joiners, clients, by |
        | | submitted | id, job, who, why, by |
        | | offered | id, run, job, clients |
        | | answered | id, run, client, answer (accepted or refused), reason (a code) |
        | | start_requested | id, run, by |
        | | started | id, run, job, clients |
        | | opened | run, round, query, attempt, cohort, contributors; stale, in asynchronous rounds |
        | | cancelled | id, run, by |
        | | ended | id, run, job, state |
        | Client | joined | client, address, by |
        | | renewed | expires |
        | | readmitted | |
        | | offered | run, job, terms, who, why, roster |
        | | approved, rejected | run, job, terms, by_hand; by, if by hand |
        | | refused | run, job, reason (a code) |
        | | started | run, job, epsilon |
        | | released | run, round, query, numbers, cohort, entry (the ledger's); late, if noted after a crash |
        | | withdrawn | run, by |
        | | cancelled, lapsed | run, job |
        | | ended | run, job, state |
        """
        if reserved := fields.keys() & _RESERVED:
            raise ValueError(f"the trail sets {sorted(reserved)} itself")
        with self._opened(late=True) as (file, head):
            self._write(file, head, event, fields)

    def begin(self, *, late: bool) -> None:
        """Does nothing to a trail that has begun. `late` says that the folder has a past which the trail lacks."""
        with self._opened(late=late):
            pass

    def read(self) -> list[Event]:
        """Oldest first, each with its "number", "time", "event" and "hash". `inspect` says whether to believe them."""
        return self.inspect().events

    def latest(self, event: str) -> Event | None:
        """It reads from the end, so a recent event costs little."""
        with self._reading() as file:
            found = (_event(line) for line in _backwards(file) if f'"event":"{event}"'.encode() in line)
            return next((each for each in found if each and each["event"] == event), None)

    def last(self, count: int) -> list[Event]:
        """The end of `read`, at the cost of the end alone."""
        with self._reading() as file:
            return list(islice(filter(None, map(_event, _backwards(file))), count))[::-1]

    def inspect(self) -> Inspection:
        """It takes no lock and writes nothing, so it works on a copy that cannot be written."""
        has_lines, head = self.path.exists(), self._head()
        events: list[Event] = []
        breaks: list[str] = []
        last = Head()
        with self._reading() as file:
            for place, line in enumerate(file, 1):
                if not line.endswith(b"\n"):
                    break  # Being written, or cut short by a crash. If it was ever whole, the head tells.
                match, event = _LINE.fullmatch(line), _event(line)
                events += [event] if event else []
                if not (match and event):
                    breaks.append(f"Line {place} is not an entry.")
                    continue
                this = Head(int(match[2]), match[3].decode())
                if this.number > last.number + 1:
                    breaks.append(f"Before line {place}, {_span(last.number + 1, this.number - 1)} missing.")
                elif this.number <= last.number:
                    breaks.append(f"Line {place} is out of order: entry {this.number} follows entry {last.number}.")
                elif _hash(last, match[1]) != this.hash or (head and head.number == this.number and head != this):
                    breaks.append(f"Line {place}, entry {this.number}, was changed, or the one before it was replaced.")
                elif event["event"] == "head_lost":
                    breaks.append(f"Before line {place}, {HEAD} was lost, so entries may have been cut off there.")
                last = this
        if head is None and has_lines:
            breaks.append(f"{HEAD} is missing or damaged, so entries after line {len(events)} may have been cut off.")
        elif head and head.number > last.number:
            breaks.append(f"The end is cut off: {_span(last.number + 1, head.number)} missing.")
        return Inspection(events, breaks, last)

    @contextmanager
    def _opened(self, *, late: bool) -> Iterator[tuple[BinaryIO, Head]]:
        """The file under its lock, and the head to go on from. A break is carried forward, and never mended."""
        refuse_planted_links(self._head_path)
        with writing(self.path), self._locked():
            head = self._head()
            if not self.path.exists():
                if head is None:
                    self._replace_head(head := Head())
                replace_file(self.path, mode=0o600)
            with self.path.open("r+b", buffering=0) as file:
                last = _last_whole(file, head)
                if head is None:
                    last = self._write(file, last, "head_lost", {})
                    self._replace_head(head := last)
                head = last if last.number > head.number else head
                if not head.number:
                    head = self._write(file, head, "trail_began", {"format": FORMAT, "late": late or None})
                yield file, head

    @contextmanager
    def _locked(self) -> Iterator[None]:
        make_file(self._lock_path)
        try:
            with FileLock(self._lock_path, mode=0o600).acquire(_BUSY_SECONDS, poll_interval=0.002):
                yield
        except Timeout:
            cure = "Stop or continue that process, then start again."
            raise RunError(f"{self.path}: another process has held this file for {_BUSY_SECONDS} s.\n{cure}") from None

    def _write(self, file: BinaryIO, head: Head, event: str, fields: dict[str, object]) -> Head:
        given = {key: value for key, value in fields.items() if value is not None}
        entry = {"number": head.number + 1, "time": stamp(), "event": event} | given
        body = json.dumps(entry, separators=(",", ":"), allow_nan=False, default=bytes.hex).encode()[:-1]
        head = Head(head.number + 1, _hash(head, body))
        line, end = body + f',"hash":"{head.hash}"}}\n'.encode(), file.seek(0, os.SEEK_END)
        try:
            while line:
                line = line[file.write(line) :]
            sync(file.fileno())
        except OSError:
            file.truncate(end)
            raise
        # In place and with no wait for the disk: it needs no room, and a head that lags does no harm.
        with suppress(OSError), self._head_path.open("r+b", buffering=0) as head_file:
            head_file.write(_dump(head))
        return head

    def _replace_head(self, head: Head) -> None:
        replace_file(self._head_path, _dump(head), mode=0o600)

    def _head(self) -> Head | None:
        try:
            # A writer may be half way through it.
            readings = [self._head_path.read_bytes() for _ in range(3)]
            fields = json.loads(max(readings, key=readings.count))
            refuse_later(self._head_path, fields["format"], FORMAT)
            is_sound = type(fields["number"]) is int and 0 <= fields["number"] < 10**17
            return Head(fields["number"], bytes.fromhex(fields["hash"]).hex()) if is_sound else None
        except (FileNotFoundError, ValueError, KeyError, TypeError, RecursionError):
            return None
        except OSError as error:
            raise _unreadable(self._head_path, error) from None

    @contextmanager
    def _reading(self) -> Iterator[BinaryIO]:
        try:
            with self.path.open("rb") if self.path.exists() else io.BytesIO() as file:
                yield file
        except OSError as error:
            raise _unreadable(self.path, error) from None


def stamp(seconds: float | None = None) -> str:
    """A time as the trail writes it: now, by default."""
    moment = datetime.now(UTC) if seconds is None else datetime.fromtimestamp(seconds, UTC)
    return moment.isoformat(timespec="seconds")


def is_event(value: object) -> bool:
    return isinstance(value, dict) and all(isinstance(value.get(key), str) for key in ("time", "event"))


def account() -> str:
    """The name of the account that runs this process; under sudo, that of the person who typed it too."""
    if sys.platform == "win32":
        return os.environ.get("USERNAME", "unknown")
    import pwd

    try:
        name = pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        name = f"user {os.getuid()}"
    person = os.environ.get("SUDO_USER", name)
    return name if person == name else f"{person} (as {name})"


def _hash(before: Head, body: bytes) -> str:
    return hashlib.sha256(before.hash.encode() + body).hexdigest()


def _dump(head: Head) -> bytes:
    return json.dumps({"format": FORMAT} | head._asdict()).encode().ljust(127) + b"\n"


def _event(line: bytes) -> Event | None:
    with suppress(ValueError, RecursionError):
        event: Event = json.loads(line, parse_constant=str)
        if is_event(event):
            return event
    return None


def _last_whole(file: BinaryIO, head: Head | None) -> Head:
    """The last entry in the file. What a crash left of a later one goes, since it was never said to be written."""
    last, torn = Head(), b""
    for line in _backwards(file):
        if not line.endswith(b"\n"):
            torn = line
        elif match := _LINE.fullmatch(line):
            last = Head(int(match[2]), match[3].decode())
            break
    end = file.seek(0, os.SEEK_END)
    if torn and head and last.number >= head.number:
        file.truncate(end - len(torn))
    elif torn:
        file.write(b"\n")
    return last


def _backwards(file: BinaryIO) -> Iterator[bytes]:
    """The file's lines, last first."""
    start, rest = file.seek(0, os.SEEK_END), b""
    while start:
        size = min(start, max(_BLOCK, len(rest)))
        start = file.seek(start - size)
        rest, *lines = io.BytesIO(file.read(size) + rest).readlines() or [b""]
        yield from reversed(lines)
    if rest:
        yield rest


def _span(first: int, last: int) -> str:
    return f"entry {first} is" if first == last else f"entries {first} to {last} are"


def _unreadable(path: Path, error: OSError) -> InputError:
    return InputError(f"{path}: cannot read this file ({error.strerror}).\nRun the command as the folder's owner.")
