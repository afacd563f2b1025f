from dataclasses import replace

import pytest
import torch
from torch.utils.data import TensorDataset

from fedcore.api import Feature, Job, Target
from fedcore.trusted.examples import Examples, Split, Traits
from fedcore.trusted.owner.objections import objections
from fedcore.trusted.owner.policy import REFUSALS, Policy, Statistics
from fedcore.trusted.owner.statistics import objections_to_rows
from tests.support.deployment import APP
from tests.support.newton import Newton
from tests.support.toy import Toy

FIT, STATS = {"algorithm": Newton()}, {"task": "stats"}
LAX = {"require_secure_aggregation": False, "allow_open": True, "trust_roster": True}


class Described(Toy):
    """Its categories are not among its options."""

    wards: int = 2
    classes: int = 2

    def features(self):
        return {"ward": Feature(values=tuple(names(self.wards)))}

    def target(self):
        return Target(kind="multiclass", columns={"label": Feature(values=tuple(names(self.classes)))})


class Disguised(Newton):
    trains_network = True


def names(count):
    return [f"P{number}" for number in range(count)]


def with_column(name, **column):
    return {"app": APP | {"columns": APP["columns"] | {name: column}}}


def codes(job, without_dp="statistics", **rules):
    data = {"path": "a.csv", "name": "a", "ledger": "ledger.sqlite"}
    policy = Policy(data=data, jobs=LAX | {"without_dp": without_dp}, statistics=rules)
    found = [refusal.code for refusal in objections(policy, Job(**{"app": APP} | job))]
    assert set(found) <= REFUSALS.keys()
    return found


@pytest.mark.parametrize(
    ("job", "expected"),
    [
        (FIT, []),
        (STATS, []),
        (FIT | {"task": "evaluate"}, []),
        ({}, ["not_statistics"]),
        ({"task": "evaluate"}, ["not_statistics"]),
        ({"algorithm": Disguised()}, ["not_statistics"]),
        (STATS | {"app": Toy()}, ["not_statistics"]),
        (FIT | {"aggregation": {"method": "mean"}}, ["not_statistics"]),
        (STATS | {"cohort": {"open": True}}, ["not_statistics"]),
        (FIT | {"privacy": {"unit": "client", "noise": "central"}}, ["not_statistics"]),
        (FIT | {"stats": {"min_cell": 4}}, ["min_cell"]),
        (STATS | with_column("ward", values=names(40)), []),
        (STATS | with_column("ward", values=names(41)), ["values"]),
        (STATS | with_column("age", missing=list(range(41))), ["values"]),
        (STATS | {"app": APP | {"missing": names(41)}}, ["values"]),
        (STATS | {"app": Described()}, []),
        (STATS | {"app": Described(wards=41)}, ["values"]),
        (STATS | {"app": Described(classes=41)}, ["values"]),
    ],
)
def test_the_rules_let_in_just_statistics_and_a_default_client_names_the_setting_that_would(job, expected):
    assert codes(job) == expected
    assert codes(job, "never") == ["needs_dp" if expected else "needs_statistics"]
    assert codes(job, "any") == []


def flags(*expressions):
    derive = {f"d{place}": each for place, each in enumerate(expressions)}
    return {"derive": derive, "columns": APP["columns"] | {name: {} for name in derive}}


def sums_of_one(numbers):
    """`n7` is 7, though no constant but 1 is written."""
    return {"n0": "1 - 1"} | {f"n{n}": f"n{n // 2} + n{n // 2}" + " + 1" * (n % 2) for n in numbers[1:]}


SPELLINGS = {
    "a list": lambda ids: {"where": f"code in ({', '.join(map(str, ids))})"},
    "a list of text": lambda ids: {"where": f"code not in ({', '.join(map(repr, names(len(ids))))})"},
    "a chain of or": lambda ids: {"where": " or ".join(f"code == {each}" for each in ids)},
    "a criterion each": lambda ids: {"where": " and ".join(f"code != {each}" for each in ids)},
    "a column each": lambda ids: flags(*(f"code == {each}" for each in ids)),
    "both places": lambda ids: flags(f"code in {tuple(ids[:20])}") | {"where": f"code not in {tuple(ids[20:])}"},
    "a product": lambda ids: flags(" * ".join(f"(code - {each})" for each in ids)),
    "sums": lambda ids: {"derive": sums_of_one(ids), "where": f"code in ({', '.join(sums_of_one(ids))})"},
}


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize(("count", "expected"), [(40, []), (41, ["values"])])
def test_identifiers_in_expressions_are_counted_however_they_are_spelt(spelling, count, expected):
    assert codes(STATS | {"app": APP | SPELLINGS[spelling](range(count))}) == expected


def test_the_rules_are_the_owners_to_change_and_do_not_bind_a_job_with_dp():
    job = STATS | with_column("ward", values=names(41)) | {"stats": {"min_cell": 3}}
    assert codes(job) == ["min_cell", "values"]
    assert codes(job, max_values=41, min_cell=3) == codes(job | {"privacy": {}}) == []


@pytest.mark.parametrize(
    ("job", "patients", "rows_each", "filtered", "expected"),
    [
        (FIT, 9, 1, None, []),
        (FIT, 8, 1, None, ["parameters"]),
        (FIT | {"task": "evaluate"}, 8, 1, None, ["parameters"]),
        (FIT | STATS, 8, 1, None, []),
        (STATS, 5, 1, 0, []),
        (STATS, 5, 1, 5, []),
        (STATS, 50, 1, 1, ["filter"]),
        (FIT, 50, 1, 4, ["filter"]),
        (FIT, 4, 10, 20, ["filter"]),
    ],
)
def test_three_parameters_need_nine_rows_and_a_filter_five_patients(job, patients, rows_each, filtered, expected):
    job, units = Job(app=APP, **job), names(patients) * rows_each
    rows = Examples(TensorDataset(), torch.arange(len(units)), units, traits=Traits(filtered=filtered))
    none = replace(rows, rows=torch.arange(0))
    data = Split(rows, none) if job.task == "train" else Split(none, rows)
    assert [refusal.code for refusal in objections_to_rows(Statistics(), job, data)] == expected
    assert not list(objections_to_rows(Statistics(rows_per_parameter=2, min_subset=1), job, data))
