"""The draw of a cohort where each client has only so many turns."""

from collections import Counter
from dataclasses import replace

from scipy import stats

from fedcore import Job
from fedcore.server.cohorts import Draw, count_participation
from fedcore.server.machine import first_state
from fedcore.server.state import Participation, Record, Store
from fedcore.trusted.contract import Contract
from tests.support.toy import Toy

CONTRACT = Contract.of(Job(app=Toy(), rounds=200, privacy={"unit": "client", "max_rounds": 2}))
CLIENTS = [f"c{number:03}" for number in range(400)]


def test_nobody_has_a_second_turn_before_all_have_had_one_and_nobody_a_third():
    store, called = Store(first_state(CONTRACT)), []
    for _ in range(161):
        store.state = store.state.next_round()
        cohort = Draw(CONTRACT, store.state).trainers(CLIENTS, 5)
        count_participation(CONTRACT, store, cohort)
        called += cohort
    assert sorted(called[:400]) == sorted(called[400:]) == CLIENTS


def test_all_who_have_had_no_turn_are_equally_likely():
    state, fresh = (
        replace(first_state(CONTRACT), participation=Participation(trained=dict.fromkeys(CLIENTS[::2], 1))),
        CLIENTS[1::2],
    )
    draws = (Draw(CONTRACT, replace(state, record=Record(round))).trainers(CLIENTS, 5) for round in range(1000))
    counts = Counter(name for cohort in draws for name in cohort)
    assert sorted(counts) == fresh and counts.total() == 5000
    assert stats.chisquare(list(counts.values())).pvalue > 0.001
