"""What one unit can change in the whole numbers that a client uploads, before the noise."""

import math

import pytest
import torch
from torch.utils.data import TensorDataset

from fedcore.api import Job, Strategy, Total
from fedcore.trusted.client.effects import Work
from fedcore.trusted.examples import Examples, Split
from fedcore.trusted.outcome import Outcome
from fedcore.trusted.stages.clip import UNCLIPPED
from fedcore.trusted.stages.stage import Opened
from fedcore.trusted.work.worker import Worker
from fedcore.trusted.work.workspace import Workspace
from tests.support.contracts import prepared, stage_of, with_clip
from tests.support.rig import entropy_from
from tests.support.toy import Toy, toy_rows

TASKS = ("statistics", "update", "evaluation")


class Surveyed(Toy):
    def statistics(self, private):
        return {"inputs": Total(lambda inputs, targets: inputs, size=4, bound=3.0)}

    def loss(self, outputs, targets):
        if (targets == 13).any():
            raise ValueError("unlucky")
        return super().loss(outputs, targets)


class Chatty(Strategy):
    def report(self, delta, local):
        return {"delta": delta, "more": {name: 100 * part for name, part in delta.items()}}, {}


def in_steps(workspace, task, inputs, targets, units=None, clip=None):
    rows = Examples(TensorDataset(inputs, targets), torch.arange(len(targets)), units)
    model = {name: torch.full_like(tensor, 0.1) for name, tensor in workspace.weights.shared.items()}
    work = Work(task, 1, model, {}, None, None, with_clip(clip or 1.0))
    outcome = Worker(workspace, "a", Split(rows, rows)).perform(work, entropy_from(0), lambda error: None)
    assert (outcome.failure, outcome.weight, outcome.count) == (None, 1.0, None)
    return stage_of(workspace.contract, "noise", task).encode(outcome, None).values


def used(workspace, task, one, other=None):
    """The largest part of its sensitivity that any jointly clipped part uses."""
    squares = {}
    for name, mechanism in stage_of(workspace.contract, "noise", task).mechanisms.items():
        change = (one[name] - (other[name] if other else 0)) / mechanism.l2
        squares[id(mechanism)] = squares.get(id(mechanism), 0) + float(change.square().sum())
    return math.sqrt(max(squares.values()))


@pytest.fixture(scope="module")
def by_record():
    return Workspace(Job(app=Surveyed(hidden=8), privacy={"noise": "distributed", "clip": 0.3}))


@pytest.fixture(scope="module")
def by_client():
    return Workspace(Job(app=Surveyed(hidden=8), strategy=Chatty(), privacy={"unit": "client"}))


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(("value", "target"), [(2.0, 1e6), (1e30, -1.0), (math.nan, 0.0), (1.0, 13.0)])
@pytest.mark.parametrize("rows", [1, 5])
def test_one_record_moves_a_sum_by_at_most_its_sensitivity(by_record, task, value, target, rows):
    inputs, targets = toy_rows(20, 0).values()
    more = torch.cat([torch.full((rows, 4), value), inputs]), torch.cat([torch.full((rows,), target), targets])
    units = [str(row) for row in range(20)]
    with_it = in_steps(by_record, task, *more, ["added"] * rows + units)
    change = used(by_record, task, with_it, in_steps(by_record, task, inputs, targets, units))
    assert (0.99 if target == 1e6 else 0) <= change <= 1


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("scale", [1.0, 1e4, 1e30])
@pytest.mark.parametrize("clip", [1e-300, 0.01, 1e300])
def test_a_whole_client_moves_a_sum_by_at_most_its_sensitivity_whatever_clip_it_is_sent(by_client, task, scale, clip):
    inputs, targets = toy_rows(50, 0).values()
    assert used(by_client, task, in_steps(by_client, task, inputs * scale, targets, clip=clip)) <= 1


def test_all_that_a_strategy_uploads_is_clipped_together(by_client):
    values = in_steps(by_client, "update", *toy_rows(50, 0).values(), clip=0.01)
    step = stage_of(by_client.contract, "noise").mechanisms["'more'/0.bias"].step
    norm = torch.cat([value.ravel() for name, value in values.items() if name != UNCLIPPED]).norm()
    assert norm * step == pytest.approx(1, abs=0.003)
    assert values[UNCLIPPED] < 0


@pytest.mark.parametrize(("rows", "target"), [(0, 0.0), (5, 13.0), (5, math.nan)])
def test_a_client_that_is_empty_or_fails_sends_zeros_and_no_code(by_client, rows, target):
    values = in_steps(by_client, "update", torch.ones(rows, 4), torch.full((rows,), target))
    assert not any(value.any() for value in values.values())


@pytest.mark.parametrize(("quantile", "clip"), [(0.2, 30.0), (0.5, 0.1), (0.9, 0.1)])
def test_the_clip_finds_its_quantile_from_above_and_below(quantile, clip):
    norms = torch.linspace(1, 3, 20, dtype=torch.float64)
    privacy = {"unit": "client", "clip_quantile": quantile, "clip": clip}
    stage = stage_of(Workspace(Job(app=Toy(), privacy=privacy)).contract, "clip")
    state = stage.init()
    for _ in range(80):
        bits = sum(prepared(stage, Outcome({"w": norm}), state).values[UNCLIPPED] for norm in norms)
        opened = Opened(values={UNCLIPPED: bits / len(norms)}, weight=1.0, survivors=(), present=(), members=len(norms))
        _, state = stage.decode(opened, state, None)
    clip = float(state["clip"])
    assert clip == pytest.approx(float(norms.quantile(quantile)), abs=0.11)
