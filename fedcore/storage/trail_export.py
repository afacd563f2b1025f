"""An audit trail as CSV, for the `log` commands and the coordinator's page."""

import csv
import io
import json
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fedcore.disk.trail import Event

FIRST = ("number", "time", "event")


def printable(line: str) -> str:
    return line if line.isprintable() else "".join(each if each.isprintable() else repr(each)[1:-1] for each in line)


def as_csv(events: list["Event"]) -> str:
    from fedcore.storage.spreadsheets import as_text  # It loads torch, which every command would wait for.

    fields = sorted({key for event in events for key in event} - {*FIRST, "hash"})
    columns, text = [*FIRST, *fields, "hash"], io.StringIO()
    for row in [columns, *([event.get(key, "") for key in columns] for event in events)]:
        cells = (cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False) for cell in row)
        csv.writer(text, lineterminator="\n").writerow(as_text(printable(cell)) for cell in cells)
    return text.getvalue()
