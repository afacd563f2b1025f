import math
import os

import pytest
import torch
from torch.utils.data import TensorDataset

from fedcore.api import Job
from fedcore.trusted.client.effects import Work
from fedcore.trusted.examples import Examples, Split
from fedcore.trusted.work.worker import Worker
from fedcore.trusted.work.workspace import Workspace
from tests.support.deployment import APP
from tests.support.newton import Newton

EVEN = [1.0] * 8


class Told(Newton):
    """The model holds the weights."""

    def row_weights(self, model, inputs, targets):
        return model.get("weights")


def model(weights):
    return {"beta": torch.zeros(3).double()} | ({"weights": torch.tensor(weights)} if weights else {})


def failure(weights, units=None, folds=(), min_patients=5):
    job = Job(app=APP, algorithm=Told(folds=len(folds)))
    rows = Examples(TensorDataset(torch.ones(8, 2), torch.ones(8)), torch.arange(8), units)
    shared = {f"fold {fold}": model(each) for fold, each in enumerate(folds)}
    work = Work("evaluation" if folds else "step", 1, model(weights), shared, None, None)
    worker = Worker(Workspace(job), "a", Split(rows, rows.select(torch.arange(0))), min_patients=min_patients)
    return worker.perform(work, os.urandom, lambda _: None).failure


@pytest.mark.parametrize(
    ("weights", "expected"),
    [
        (EVEN, None),
        (None, None),
        ([1.0] * 5 + [0.0] * 3, None),
        ([1.0] * 4 + [0.0] * 4, "few_patients"),
        ([94.9, 5.1] * 4, None),
        ([95.1, 4.9] * 4, "few_patients"),
        ([0.0] * 8, "few_patients"),
        ([math.inf] * 8, "few_patients"),
        ([math.nan, *EVEN[1:]], "few_patients"),
        ([[1.0, 1e-9]] * 8, None),
        ([[1.0, 1e-9]] * 7 + [[1.0, 1e-3]], "few_patients"),
        ([-1.0, *EVEN[1:]], "error"),
        (EVEN[1:], "error"),
    ],
)
def test_a_step_is_declined_if_four_patients_hold_over_95_percent_of_any_fits_weight(weights, expected):
    assert failure(weights) == expected
    assert failure(weights, min_patients=0) is None


def test_a_patients_rows_count_together():
    assert failure(EVEN, units="abcdabcd") == "few_patients"
    assert failure(EVEN, units="abcdeabc") is None
    assert failure(EVEN, units="abcdabcd", min_patients=4) is None


def test_each_folds_model_is_weighed():
    assert failure(EVEN, folds=[EVEN, EVEN]) is None
    assert failure(EVEN, folds=[EVEN, [1e6, *EVEN[1:]]]) == "few_patients"
