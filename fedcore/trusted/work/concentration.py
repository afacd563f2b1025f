"""Refuses a model under which a client's sums would rest on a few patients, as a huge coefficient can make them."""

import torch
from torch import Tensor

from fedcore.api.algorithm import Algorithm
from fedcore.api.algorithms import algorithm_of
from fedcore.api.errors import InputError, PluginError, blame
from fedcore.api.job import Job, fold_count
from fedcore.api.tensors import Tensors
from fedcore.trusted.client.effects import Work
from fedcore.trusted.examples import Examples
from fedcore.trusted.sums import fold_name

MOST_WEIGHT = 0.95


class FewPatients(InputError):
    """The client declines the query."""


@torch.no_grad()
def require_spread(job: Job, work: Work, rows: Examples, min_patients: int) -> None:
    """Of the model that the server gave, and of each fold's. `rows` are those that the query reads."""
    algorithm = algorithm_of(job)
    models = [work.model, *(work.shared.get(fold_name(fold)) for fold in range(fold_count(job)))]
    for model in filter(None, models) if len(rows) else ():
        if (weights := _by_patient(algorithm, model, rows)) is None:
            continue
        total, heaviest = weights.sum(0), weights.sort(0, descending=True).values[: min_patients - 1].sum(0)
        if not (total.isfinite() & (total > 0) & (heaviest <= MOST_WEIGHT * total)).all():
            raise FewPatients(
                f"Under the model of round {work.round}, fewer than {min_patients} patients hold nearly all the weight."
                "\nThe fit may be diverging, or the server may be trying to isolate them. See statistics.min_patients."
            )


def _by_patient(algorithm: Algorithm, model: Tensors, rows: Examples) -> Tensor | None:
    """A row for each patient, and a column for each fit."""
    with blame(algorithm, "row_weights"):
        if (given := algorithm.row_weights(model, *rows.batch(torch.arange(len(rows))))) is None:
            return None
        if len(given) != len(rows) or not given.numel() or (given < 0).any():
            raise PluginError(algorithm, "row_weights", "must give a row for each example, with no negative weight.")
        weights = given.double().reshape(len(rows), -1)
    return weights.new_zeros(rows.unit_count, weights.shape[1]).index_add(0, rows.owners, weights)
