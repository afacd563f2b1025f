"""When a run started and ended. They have a file of their own, so that a simulation's summary repeats to the byte."""

import json
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from fedcore.api.errors import refuse_later
from fedcore.disk.files import replace_file

FORMAT, FILE = 1, "dates.json"


class Dates(NamedTuple):
    started: str | None = None
    """None if the run began under a release that kept no dates."""
    ended: str | None = None
    """None while it runs."""


def read(folder: Path) -> Dates:
    """Dates that are missing or damaged are unknown, which stops no run."""
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        fields = json.loads((folder / FILE).read_bytes())
        refuse_later(folder / FILE, fields["format"], FORMAT)
        times = (fields[key] for key in Dates._fields)
        return Dates(*(None if time is None else datetime.fromisoformat(time).isoformat() for time in times))
    return Dates()


def write(folder: Path, dates: Dates) -> None:
    replace_file(folder / FILE, json.dumps({"format": FORMAT} | dates._asdict(), indent=2).encode() + b"\n")
