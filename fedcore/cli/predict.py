"""`fedcore predict`."""

import csv
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fedcore.api.algorithms import scorer_of
from fedcore.api.errors import PluginError, blame
from fedcore.api.job import Job, what_is_predicted
from fedcore.cli.console import say
from fedcore.storage.runs import RunFolder
from fedcore.storage.spreadsheets import as_text

_BATCH = 4096


def read_trained(run: Path) -> tuple[Job, nn.Module]:
    folder = RunFolder(run)
    job, model = folder.read_model()
    if not folder.is_complete():
        say(f"{run}: this run has not finished, so its model is only partly trained.", "yellow")
    return job, model


def print_predictions(run: Path, table: Path) -> None:
    job, model = read_trained(run)
    plugin = scorer_of(job)
    with torch.no_grad(), blame(plugin, "predict"):
        columns, notes = job.app.predict(model, table) if plugin is job.app else _own_columns(job, model, table)
        # Lists, because a tensor's cells would print as "tensor(0.5)".
        cells = [column.tolist() if isinstance(column, torch.Tensor) else column for column in columns.values()]
        if "prediction" not in columns or len(set(map(len, cells))) > 1:
            raise PluginError(plugin, "predict", 'must return columns of one length, one of them named "prediction".')
    if sentence := what_is_predicted(job):
        say(sentence)
    for note in notes:
        say(note, "yellow")
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(map(_cell, columns))
    writer.writerows(map(_cell, row) for row in zip(*cells, strict=True))


def _own_columns(job: Job, model: nn.Module, table: Path) -> tuple[Mapping[str, Any], Sequence[str]]:
    """Those of an algorithm's own `predict`, after any that say which row each is."""
    with blame(job.app, "unlabelled"):
        inputs, names, notes = job.app.unlabelled(table)
    batches = [model(batch) for batch in inputs.split(_BATCH)]
    return {**names, **{name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}}, notes


def _cell(cell: Any) -> Any:
    return as_text(cell) if isinstance(cell, str) else cell
