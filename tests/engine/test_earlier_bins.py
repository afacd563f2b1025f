"""A run that an earlier release left in the middle of an evaluation, whose histogram of scores had 20 bins."""

import pytest
import torch

from fedcore import Job
from fedcore.aggregation.survey import ROWS
from fedcore.engine import folding
from fedcore.engine import messages as m
from fedcore.engine.client import Client
from fedcore.engine.plan import Plan
from fedcore.engine.server import first_state
from fedcore.engine.state import ClientState, Outcome
from fedcore.secagg.grid import Sum

EARLIER = {"scores": torch.ones(20), "loss": torch.ones(1), "brier": torch.ones(1), ROWS: torch.ones(1)}


@pytest.fixture(scope="module")
def plan():
    app = {"name": "tabular", "label": "y", "columns": {"x": {"min": 0, "max": 1}}}
    return Plan(Job(rounds=1, app=app, privacy={}))


def todays(plan):
    return {name: torch.ones(shape) for name, shape in plan.layout("evaluation").wide.items()}


def test_a_client_sits_out_the_retry_and_draws_no_fresh_noise(plan):
    invite = m.Invite(m.Tag(b"run", 1, 2, "evaluation"), first_state(plan).model, {}, plan.frozen, {})

    def answer(values):
        state = ClientState(1, "evaluation", m.hash_inputs(invite), Outcome(values))
        [effect] = Client(plan, b"run", "a", None, {}, bytes, state).receive(invite)
        return effect.reply

    assert answer(EARLIER) == m.Decline(invite.tag, "lost_place")
    assert isinstance(answer(todays(plan)), m.Ready)


def test_the_server_scores_the_groups_that_are_left(plan):
    state = folding.with_survey(first_state(plan), Sum(EARLIER, weight=3.0, saturated=0), 3, 3.0)
    for _ in range(2):
        state = folding.with_survey(state, Sum(todays(plan), weight=4.0, saturated=0), 4, 4.0)
    assert (state.surveyed_clients, float(state.surveyed[ROWS])) == (8, 2)
