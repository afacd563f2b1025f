"""`fedcore predict`."""

import csv
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fedcore.api.algorithms import has_apps_outputs
from fedcore.api.errors import InputError, PluginError, blame
from fedcore.api.job import Job, what_is_predicted
from fedcore.api.jobfile import parse_assignment, split_key
from fedcore.api.options import overrides
from fedcore.cli.console import say
from fedcore.storage.runs import RunFolder
from fedcore.storage.spreadsheets import as_text
from fedcore.training.models import Fitted

_BATCH = 4096
_EXAMPLE = "algorithm.horizon=365"


def read_trained(run: Path, options: Mapping[str, Any] | None = None) -> tuple[Job, nn.Module]:
    folder = RunFolder(run)
    job, model = folder.read_model(options)
    if not folder.is_complete():
        say(f"{run}: this run has not finished, so its model is only partly trained.", "yellow")
    return job, model


def print_predictions(run: Path, table: Path, assignments: Sequence[str] = ()) -> None:
    job, model = read_trained(run, dict(map(_algorithm_option, assignments)))
    by_app = has_apps_outputs(job) and not (job.algorithm and overrides(job.algorithm, "predict"))
    own = model if isinstance(model, Fitted) and not by_app else None
    with torch.no_grad(), blame(plugin := own.algorithm if own else job.app, "predict"):
        columns, notes = _own_columns(job, own, table) if own else job.app.predict(model, table)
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


def _algorithm_option(assignment: str) -> tuple[str, Any]:
    key, value = parse_assignment(assignment, _EXAMPLE)
    table, option, *_ = [*split_key(key), "", ""]
    if table != "algorithm" or option in ("", "name"):
        cure = f"Only an option of its algorithm may be set, as in --set {_EXAMPLE}."
        raise InputError(f'--set "{assignment}": the model keeps the job that it was fitted with.\n{cure}')
    return key, value


def _own_columns(job: Job, model: Fitted, table: Path) -> tuple[Mapping[str, Any], Sequence[str]]:
    """Those of an algorithm's own `predict`, after any that say which row each is."""
    with blame(job.app, "unlabelled"):
        inputs, names, notes = job.app.unlabelled(table)
    batches = [model.predict(batch) for batch in inputs.split(_BATCH)]
    return {**names, **{name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}}, notes


def _cell(cell: Any) -> Any:
    return as_text(cell) if isinstance(cell, str) else cell
