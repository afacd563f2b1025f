import numpy as np
import pandas as pd
import pytest

from fedcore import Job
from fedcore.api import InputError
from fedcore.simulation.checking import examine

N = np.arange(60)
WARD = pd.DataFrame(
    {
        "site": N % 4,
        "age": 30 + N,
        "sbp": 90 + N * 7 % 80,
        "days": 5 + N * 11,
        "status": np.where(N % 3, "alive", "dead"),
    }
)
COLUMNS = {"age": {"min": 0, "max": 110}, "sbp": {"min": 50, "max": 250}, "status": {"values": ["alive", "dead"]}}
SURVIVAL = {"objective": "survival", "time": "days", "columns": COLUMNS | {"days": {"max": 900, "others": "missing"}}}
DATES = pd.date_range("2020-01-01", periods=60)
FORMS = pd.concat([WARD.assign(status=None), WARD.assign(age=None, sbp=None)])


def job(path, app=None, **more):
    app = {"name": "tabular", "label": "status", "columns": COLUMNS} | (app or {})
    return Job(app=app, **{"simulation": {"data": path, "split_by": "site"}} | more)


@pytest.mark.parametrize("privacy", [None, {"epsilon": 3}])
@pytest.mark.parametrize(
    ("table", "app", "cause"),
    [
        (
            WARD.assign(days=WARD.days.where(WARD.status == "dead")),
            SURVIVAL,
            '40 of the 40 rows whose "status" is "alive"',
        ),
        (WARD.assign(days=WARD.days.where((N % 3 == 0) | (N == 1))), SURVIVAL, "39 of the 40 .*\n.*last contact"),
        (WARD.assign(days=DATES), SURVIVAL, "it holds dates"),
        (WARD.assign(days=DATES.strftime("%Y%m%d")), SURVIVAL, "it holds dates"),
        (WARD.assign(days=DATES), SURVIVAL | {"columns": COLUMNS | {"days": {"max": 900}}}, "never a date"),
        (WARD.assign(status=WARD.status.where(N % 5 > 0, "transplant")), SURVIVAL, "third outcome"),
        (FORMS, {}, '"age", "sbp", since the rows that have one lack "status".\n.*one row'),
        (WARD.assign(sbp="NA"), {}, '"sbp", which is empty'),
        (WARD.assign(sbp="high"), {"columns": COLUMNS | {"sbp": {"min": 0, "max": 9, "others": "missing"}}}, '"high"'),
        (WARD.assign(status="alive"), {}, 'the same "status"'),
        (WARD.assign(status="alive"), SURVIVAL, 'the same "status"'),
    ],
)
def test_a_table_that_cannot_answer_is_refused_with_the_cause(save, table, app, cause, privacy):
    with pytest.raises(InputError, match=cause):
        examine(job(save(table), app, privacy=privacy))


def test_the_cure_for_a_third_status_works(save):
    path = save(WARD.assign(status=WARD.status.where(N % 5 > 0, "transplant")))
    with pytest.raises(InputError, match=r'\[columns."status".codes\]\n *"transplant" = '):
        examine(job(path, SURVIVAL))
    save('[columns."status".codes]\n"transplant" = "alive"', "ward.csv.fedcore.toml")
    assert sum(len(each.train) + len(each.test) for each in examine(job(path, SURVIVAL))[1].values()) == 60


def test_a_survival_study_in_which_everyone_died_is_accepted(save):
    assert len(examine(job(save(WARD.assign(status="dead")), SURVIVAL))[1]) == 4


def test_one_small_hospital_may_have_an_empty_column_and_no_events(save):
    small = save(WARD[:12].assign(sbp=None, status="alive"), "small.csv")
    files = {"a": small, "b": save(WARD, "b.csv"), "c": save(WARD, "c.csv")}
    study = job(small, SURVIVAL, simulation={"files": files})
    assert list(examine(study)[1]) == ["a", "b", "c"]
    assert list(examine(study, small)[1]) == ["client"]


def test_one_hospitals_table_with_no_predictor_at_all_is_refused(save):
    with pytest.raises(InputError, match="no usable row has a value"):
        examine(job(save(FORMS)), save(FORMS))
