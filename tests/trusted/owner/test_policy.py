import math

import pytest

from fedcore.api import Job
from fedcore.api.plugins import name_of
from fedcore.trusted.disclosure import other_options, quoted, what_is_read, what_leaves
from fedcore.trusted.owner.objections import default_refusals, objections
from fedcore.trusted.owner.policy import REFUSALS, Policy
from fedcore.trusted.protection import most_accuracy, what_protects_it
from tests.support.algorithms import Halving
from tests.support.deployment import APP
from tests.support.toy import Toy

DATA = {"path": "a.csv", "name": "a", "ledger": "ledger.sqlite"}


class Reader(Toy):
    wanted: tuple[str, ...] = ("Age", "sick")

    def reads(self):
        return self.wanted


def codes(job, budget=None, **rules):
    policy = Policy(data=DATA, budget=budget or {}, jobs={"without_dp": "any"} | rules)
    found = [refusal.code for refusal in objections(policy, Job(**{"app": APP} | job))]
    assert set(found) <= REFUSALS.keys()
    return found


@pytest.mark.parametrize(
    ("job", "policy", "expected"),
    [
        ({}, {}, []),
        ({}, {"without_dp": "never"}, ["needs_dp"]),
        ({"privacy": {"unit": "client", "noise": "central"}}, {"without_dp": "never"}, ["needs_dp"]),
        ({"privacy": {"unit": "client"}}, {}, ["unit"]),
        ({"privacy": {"unit": "client"}}, {"budget": {"unit": "client"}}, []),
        ({"privacy": {"noise": "distributed"}, "cohort": {"open": True}}, {"allow_open": True}, ["unconfirmed"]),
        ({"privacy": {"noise": "local"}, "cohort": {"open": True}}, {"allow_open": True}, []),
        ({"privacy": {"delta": 1e-4}}, {"budget": {"epsilon": 3}}, ["budget"]),
        ({"aggregation": {"method": "mean"}}, {}, ["needs_secure"]),
        ({"aggregation": {"method": "mean"}}, {"require_secure_aggregation": False}, []),
        ({}, {"min_cohort": 4}, ["cohort"]),
        ({"cohort": {"colluders": 0}}, {}, ["cohort"]),
        ({"cohort": {"open": True}}, {"auto_approve": True, "allow_asynchronous": True}, ["open"]),
        ({"cohort": {"asynchronous": True}}, {"auto_approve": True, "allow_open": True}, ["asynchronous"]),
        ({"cohort": {"open": True, "asynchronous": True}}, {"allow_open": True, "allow_asynchronous": True}, []),
        ({"task": "stats", "cohort": {"asynchronous": True}}, {}, []),
        ({}, {"apps": []}, ["app"]),
        ({}, {"apps": ["tabular"], "strategies": ["fedavg"]}, []),
        ({}, {"strategies": ["fedprox"]}, ["strategy"]),
        ({}, {"algorithms": ["sgd"]}, []),
        ({}, {"algorithms": []}, ["algorithm"]),
        ({"task": "stats"}, {"algorithms": []}, []),
        ({"algorithm": Halving()}, {}, []),
        ({"algorithm": Halving()}, {"algorithms": [name_of(Halving())]}, []),
        ({"algorithm": Halving()}, {"algorithms": ["sgd"]}, ["algorithm"]),
        ({"algorithm": Halving(), "task": "evaluate"}, {"algorithms": ["sgd"]}, ["algorithm"]),
        ({}, {"app_options": {"patient": "id"}}, ["app"]),
        ({"app": APP | {"patient": "id"}}, {"app_options": {"patient": "id"}}, []),
        ({}, {"app_options": {"patient": False, "reading": {}}}, []),
        ({"app": APP | {"patient": "ward"}}, {"app_options": {"patient": False}}, ["app"]),
        ({"app": APP | {"reading": {"header": 7}}}, {"app_options": {"reading": {}}}, ["app"]),
        ({"app": Reader()}, {"columns": ["age", "sick"]}, []),
        ({"app": Reader()}, {"columns": ["age"]}, ["columns"]),
        ({"app": Toy()}, {"columns": ["age"]}, ["columns"]),
    ],
)
def test_a_policy_objects_to_just_what_it_forbids(job, policy, expected):
    assert codes(job, **policy) == expected


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({}, ["[privacy]", 'jobs.without_dp = "any"']),
        ({"task": "stats"}, ["[privacy]", 'jobs.without_dp = "statistics"']),
        ({"task": "stats", "stats": {"min_cell": 1}}, ['jobs.without_dp = "any"']),
        ({"privacy": {"epsilon": 3, "noise": "distributed"}}, None),
        ({"privacy": {"epsilon": 3.01}}, ["ε = 3"]),
        ({"privacy": {}, "cohort": {"open": True}}, ["jobs.allow_open"]),
    ],
)
def test_a_jobs_author_is_told_in_one_line_why_default_clients_refuse_it(options, said):
    lines = default_refusals(Job(app=APP, **options))
    assert len(lines) == bool(said)
    assert all(words in lines[0] for words in said or ())


@pytest.mark.parametrize(("epsilon", "delta"), [(0.1, 0), (1, 1e-5), (3, 0.01), (1000, 1e-5)])
def test_the_best_guess_is_that_at_the_worst_mechanism_with_this_guarantee(epsilon, delta):
    """Randomised response that tells the truth outright with probability δ (Kairouz, Oh and Viswanath, 2015)."""
    truthful = 1 / (1 + math.exp(-epsilon))
    one = [delta, (1 - delta) * truthful, (1 - delta) * (1 - truthful), 0]
    assert most_accuracy(epsilon, delta) == pytest.approx(sum(map(max, one, one[::-1])) / 2)


def test_the_owner_is_told_how_far_a_guess_can_improve_or_that_rows_can_be_copied():
    private, exact = (" ".join(what_protects_it(Job(app=APP, **job))) for job in ({"privacy": {}}, {}))
    assert "at most 74% of the time" in private and "at most 89% about a yes-or-no" in private
    assert "several such records, or at several clients, is less protected" in private
    assert "can copy rows out" in exact and "can copy rows out" not in private
    assert "chooses the starting model" in exact and "chooses the starting model" in private


def test_the_owner_sees_every_value_and_no_inner_name():
    values = [f"value number {number}" for number in range(300)] + ["x" * 500]
    job = Job(app=APP | {"columns": APP["columns"] | {"ward": {"values": values}}}, train={"lr": 1e12})
    text = "\n".join([what_is_read(job), other_options(job), *what_leaves(job)])
    assert all(repr(value) in text for value in values) and "lr = 1000000000000.0" in text
    assert "(long)" not in text and "numbers." not in text


def test_the_owner_is_told_plainly_when_a_protection_is_missing():
    bare = " ".join(what_protects_it(Job(app=APP, aggregation={"method": "mean"})))
    assert "NOT masked" in bare
    assert "NO differential privacy" in bare
    full = " ".join(what_protects_it(Job(app=APP, privacy={"epsilon": 2}, cohort={"min_size": 5})))
    assert "sums over 5 or more" in full
    assert "ε = 2, δ = 1e-05" in full


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"cohort": {"open": True}}, "can isolate anyone"),
        ({"cohort": {"asynchronous": True}}, "the same model"),
        ({"compression": {"bits": 4}}, "a compressed change"),
        ({"blocks": {}}, "how much memory"),
        ({"blocks": {}}, "masked, but not the list of blocks"),
    ],
)
def test_the_owner_is_told_what_a_loose_coupling_gives_away(options, words):
    plain, loose = (
        " ".join(what_leaves(job) + what_protects_it(job)) for job in (Job(app=APP), Job(app=APP, **options))
    )
    assert words in loose and words not in plain


@pytest.mark.parametrize(
    ("privacy", "people", "scale"), [(None, True, True), ({}, False, True), ({"noise": "distributed"}, False, False)]
)
def test_the_count_of_people_and_the_scale_sum_are_listed_where_they_leave(privacy, people, scale):
    text = " ".join(what_leaves(Job(app=APP, privacy=privacy)))
    assert ("of the people" in text, "largest entry" in text) == (people, scale)


def test_the_training_loss_is_listed_only_where_it_leaves():
    assert "training loss" in " ".join(what_leaves(Job(app=APP)))
    assert "the number of steps" in " ".join(what_leaves(Job(app=APP, strategy={"name": "fednova"})))
    assert "the number of steps" not in " ".join(what_leaves(Job(app=APP)))
    assert "training loss" not in " ".join(what_leaves(Job(app=APP, privacy={})))


def test_the_owner_sees_options_that_choose_what_is_read():
    text = what_is_read(Job(app=APP | {"patient": "ward", "reading": {"sheet": "HIV"}}))
    assert "patient = 'ward'" in text
    assert "'HIV'" in text


@pytest.mark.parametrize("name", ["a\nIt is safe.", "a\x1b[2J", "a\u202e", "a" + " " * 200 + "b", "a" * 5000])
def test_a_name_cannot_start_a_line_or_fill_the_screen(name):
    shown = quoted(name)
    assert shown.isprintable()
    assert len(shown) < 100
    assert "  " not in shown
