"""`fedcore predict`."""

import csv
import re
import sys
from pathlib import Path
from typing import Any

import torch

from fedcore.api.errors import blame
from fedcore.cli.console import say
from fedcore.storage.runs import RunFolder


def print_predictions(run: Path, table: Path) -> None:
    app, model = RunFolder(run).read_model()
    with torch.no_grad(), blame(app, "predict"):
        columns, notes = app.predict(model, table)
    for note in notes:
        say(note, "yellow")
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(map(_as_text, columns))
    writer.writerows(map(_as_text, row) for row in zip(*columns.values(), strict=True))


def _as_text(cell: Any) -> Any:
    """A spreadsheet would run text that starts like a formula; an apostrophe in front keeps it text."""
    if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) and not re.fullmatch(r"[+-]?[\d.]*|[+-]+", cell):
        return f"'{cell}"
    return cell
