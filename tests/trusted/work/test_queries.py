"""An algorithm's own queries on a deployed client, given whatever a server may send."""

import math
from unittest.mock import patch

import pytest
import torch

from fedcore.api import Algorithm, Histogram, Outer, Query, Total
from fedcore.trusted.client.effects import Work
from fedcore.trusted.examples import Split
from fedcore.trusted.stages.clip import Clip
from fedcore.trusted.work.worker import Worker
from tests.support.toy import toy_rows
from tests.support.worker import Rig, additions, app_with, examples_of, key, toy_examples

MIXES = "depends on the other examples"


def asking(of, **sums):
    class Asking(Algorithm):
        def queries(self):
            return {"step": Query(lambda given, inputs, _: of(inputs, given.model["w"]), sums)}

        def update(self, state, query, totals):
            return state

    return Rig(for_client=True, algorithm=Asking(), privacy={})


def answer(rig, examples, weights):
    """The outcome, and its sums before noise."""
    work = Work("step", 1, {"w": weights}, {}, None, 100.0)
    with additions() as seen:
        outcome = Worker(rig.workspace, "c0", Split(examples, examples)).perform(work, key(), rig.complaints.append)
    return outcome, [values for values, _ in seen]


def centred(inputs, weights):
    scores = inputs[:, 0] * weights[0]
    return {"offset": weights[1].expand(len(inputs)), "centred": scores - scores.mean()}


def bins_by_rank(inputs, weights):
    return {"bins": inputs.argsort(dim=0, stable=True).argsort(dim=0) % 16 + 400 * torch.arange(4)}


def shared_right(inputs, weights):
    return {"outer": Outer(inputs, inputs - inputs.mean(dim=0))}


SCORES = {"offset": Total(bound=1.0), "centred": Total(bound=1.0)}


@pytest.mark.parametrize(
    ("of", "sums", "weights", "name"),
    [
        (centred, SCORES, [1, 1e6], "centred"),
        (centred, SCORES, [1e-6, 0], "centred"),
        (bins_by_rank, {"bins": Histogram(size=1600, picks=4)}, [1], "bins"),
        (shared_right, {"outer": Total(size=16, bound=1.0)}, [1], "outer"),
    ],
    ids=["beside a huge sum", "with tiny weights", "in nearby bins", "in an outer product"],
)
def test_mixing_is_refused_at_any_scale_that_the_server_chooses(of, sums, weights, name):
    rig = asking(of, **sums)
    outcome, _ = answer(rig, toy_examples(30), torch.tensor(weights).float())
    assert outcome.failure == "error" and f'"{name}" {MIXES}' in str(rig.complaints[0])


def test_a_statistic_that_bins_by_the_batch_is_refused_however_many_bins_it_has():
    ranks = Histogram(lambda inputs, _: bins_by_rank(inputs, None)["bins"], size=1600, picks=4)
    rig = Rig(app_with(statistics=lambda self, _: {"ranks": ranks}), privacy={})
    assert rig.perform(toy_examples(30), "statistics").failure == "error" and MIXES in str(rig.complaints[0])


def newton(inputs, weights):
    risk = (inputs.to(weights.dtype) @ weights).sigmoid().reshape(len(inputs), 1)
    return {"outer": Outer(inputs * risk, inputs), "bins": (8 * risk).expand(-1, 3), "slope": inputs / risk}


NEWTON = {"outer": Total(size=16, bound=2.0), "bins": Histogram(size=8, picks=3), "slope": Total(size=4, bound=0.5)}


@pytest.mark.parametrize(
    "weights",
    [
        torch.tensor([0.3, -1, 2, 0.1]),
        torch.tensor([3e38, -3e38, 0, 0]),
        torch.tensor([1e-300, 0, 0, 1e300], dtype=torch.float64),
        torch.full((4,), math.nan),
        torch.ones(4, dtype=torch.bfloat16),
        torch.ones(4, dtype=torch.int64),
        torch.ones(4, 32),
        torch.ones(0),
    ],
)
def test_no_patient_changes_whether_a_query_is_answered_or_moves_a_sum_past_its_bound(weights):
    rig, rows = asking(newton, **NEWTON), toy_rows(40, 0)
    units = [f"p{row % 30}" for row in range(40)]
    without, before = answer(rig, examples_of(**rows, units=units), weights)
    assert (without.failure is None) == (weights.shape == (4,))
    for row in ([3e38, 3e38, 0, 1], [1e-30, 0, 0, 0], [math.nan, math.inf, 0, 0], [5, 5, 5, 5], [0, 0, 0, 0]):
        inputs = torch.cat([torch.tensor([row] * 7), rows["inputs"]])
        outcome, after = answer(rig, examples_of(inputs, torch.zeros(47), ["new"] * 7 + units), weights)
        assert outcome.failure == without.failure
        for one, other, bound in zip(before, after, (2.0, math.sqrt(3), 0.5), strict=outcome.failure is None):
            assert (one - other).norm() <= bound + 1e-4


def test_a_client_whose_update_fails_in_a_stage_sends_what_one_with_no_data_does():
    rig = Rig(privacy={"unit": "client", "noise": "distributed"})
    with patch.object(Clip, "prepare", side_effect=MemoryError):
        failed, empty = rig.perform(toy_examples(30)), rig.perform(toy_examples(0))
    assert failed.failure is None and len(rig.complaints) == 1
    torch.testing.assert_close(failed.values, empty.values, rtol=0, atol=0)
