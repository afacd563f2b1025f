"""A feature is one subclass of `Stage` and a line in `ORDER`, however the run is driven."""

from dataclasses import replace

import pytest
import torch

from fedcore import simulate
from fedcore.trusted.stages import pipeline
from fedcore.trusted.stages.stage import Stage
from fedcore.trusted.stages.weight import Weight
from tests.support.toy import toy_job


def scaled(result, factor):
    return replace(result, values={slot: value * factor for slot, value in result.values.items()})


class Scaling(Stage):
    """Clients multiply by the server's factor and then by 2. The server undoes both, and doubles its factor."""

    name = "scaling"

    @classmethod
    def applies(cls, terms):
        return True

    def init(self):
        return {"factor": torch.tensor(2.0)}

    def prepare(self, outcome, context):
        return scaled(outcome, context.given["factor"])

    def encode(self, outcome, sealed):
        return scaled(outcome, 2)

    def decode(self, opened, state, entropy):
        noted = replace(opened, notes={"clip": float(state["factor"])})
        return scaled(noted, 1 / (2 * state["factor"])), {"factor": 2 * state["factor"]}


@pytest.mark.parametrize(
    ("clients", "simulation", "is_batched"), [(3, {}, False), (3, {"masks": False}, False), (8, {"masks": False}, True)]
)
def test_a_new_stage_runs_on_both_sides(tmp_path, monkeypatch, clients, simulation, is_batched):
    job = toy_job(tmp_path, [30] * clients, simulation=simulation)
    usual, place = simulate(job), pipeline.ORDER.index(Weight)
    monkeypatch.setattr(pipeline, "ORDER", (*pipeline.ORDER[:place], Scaling, *pipeline.ORDER[place:]))
    run = simulate(job)
    assert bool(run.summary["batching"]) == is_batched
    assert [line["clip"] for line in run.history] == [2, 4, 8]
    torch.testing.assert_close(run.model.state_dict(), usual.model.state_dict())
    assert (run.metrics, run.summary["test_rows"]) == (pytest.approx(usual.metrics, 1e-4), usual.summary["test_rows"])
