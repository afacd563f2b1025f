"""The draw of a cohort where each client has only so many turns."""

from collections import Counter
from dataclasses import replace

from scipy import stats

from fedcore import Job
from fedcore.engine.cohorts import Draw, with_turns
from fedcore.engine.plan import Plan
from fedcore.engine.server import first_state
from fedcore.engine.state import Record
from tests.support.toy import Toy

PLAN = Plan(Job(app=Toy(), rounds=200, privacy={"unit": "client", "max_rounds": 2}))
CLIENTS = [f"c{number:03}" for number in range(400)]


def test_nobody_has_a_second_turn_before_all_have_had_one_and_nobody_a_third():
    state, called = first_state(PLAN), []
    for _ in range(161):
        state = state.next_round()
        cohort = Draw(PLAN, state).trainers(CLIENTS, 5)
        state, called = with_turns(PLAN, state, cohort), called + cohort
    assert sorted(called[:400]) == sorted(called[400:]) == CLIENTS


def test_all_who_have_had_no_turn_are_equally_likely():
    state, fresh = replace(first_state(PLAN), turns=dict.fromkeys(CLIENTS[::2], 1)), CLIENTS[1::2]
    draws = (Draw(PLAN, replace(state, record=Record(round))).trainers(CLIENTS, 5) for round in range(1000))
    counts = Counter(name for cohort in draws for name in cohort)
    assert sorted(counts) == fresh and counts.total() == 5000
    assert stats.chisquare(list(counts.values())).pvalue > 0.001
