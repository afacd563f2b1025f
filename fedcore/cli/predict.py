"""`fedcore predict`."""

import csv
import sys
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fedcore.api.errors import PluginError, blame
from fedcore.api.job import Job, what_is_predicted
from fedcore.cli.console import say
from fedcore.storage.runs import RunFolder
from fedcore.storage.spreadsheets import as_text


def read_trained(run: Path) -> tuple[Job, nn.Module]:
    folder = RunFolder(run)
    job, model = folder.read_model()
    if not folder.is_complete():
        say(f"{run}: this run has not finished, so its model is only partly trained.", "yellow")
    return job, model


def print_predictions(run: Path, table: Path) -> None:
    job, model = read_trained(run)
    app = job.app
    with torch.no_grad(), blame(app, "predict"):
        columns, notes = app.predict(model, table)
        # Lists, because a tensor's cells would print as "tensor(0.5)".
        cells = [column.tolist() if isinstance(column, torch.Tensor) else column for column in columns.values()]
        if "prediction" not in columns or len(set(map(len, cells))) > 1:
            raise PluginError(app, "predict", 'must return columns of one length, one of them named "prediction".')
    if sentence := what_is_predicted(job):
        say(sentence)
    for note in notes:
        say(note, "yellow")
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(map(_cell, columns))
    writer.writerows(map(_cell, row) for row in zip(*cells, strict=True))


def _cell(cell: Any) -> Any:
    return as_text(cell) if isinstance(cell, str) else cell
