"""Each fault names the term and the cure, and no estimate is given for it."""

import numpy as np
import pytest
import statsmodels.formula.api as smf
import torch

from fedcore.api import InputError, RunError
from tests.support.studies import COLUMNS, FORMULA, assert_same, estimates, fitted, flow_of, study


def blank(run):
    return set(estimates(run).index[estimates(run).isna().all(axis=1)])


def said(run):
    return " ".join(run.summary["withheld"])


@pytest.mark.parametrize(("objective", "label"), [("binary", "died"), ("count", "falls"), ("survival", "event")])
def test_a_category_with_no_events_gets_no_estimate(tmp_path, objective, label):
    table = study()
    table.loc[table.stage == "III", label] = 0

    run = fitted(tmp_path, table, objective)

    assert blank(run) == {"stage=III"}
    assert "for stage=III: it separates the outcomes" in said(run)
    assert not blank(fitted(tmp_path, table, objective, {"ridge": 1}))
    if objective == "binary":
        peer = smf.logit(f"died ~ {FORMULA}", table[table.stage != "III"]).fit(disp=0)
        assert_same(run, peer.params, peer.bse)


def test_a_reference_with_no_events_takes_its_whole_category_and_the_intercept_with_it(tmp_path):
    table = study()
    table.loc[table.stage == "I", "died"] = 0
    assert blank(fitted(tmp_path, table)) == {"(intercept)", "stage=II", "stage=III"}


@pytest.mark.parametrize("column", ["age", "sex"])
def test_complete_separation_stops_the_run_and_a_ridge_cures_it(tmp_path, column):
    table = study()
    table["died"] = (table.age > 70 if column == "age" else table.sex == "M").astype(int)
    with pytest.raises(RunError, match=rf"separate the outcomes completely, above all {column}.*\n.*ridge = 1"):
        fitted(tmp_path, table)
    assert not blank(fitted(tmp_path, table, "binary", {"ridge": 1}))


@pytest.mark.parametrize("objective", ["binary", "survival"])
def test_collinear_and_constant_terms_get_no_estimate_and_change_no_other(tmp_path, objective):
    table = study()
    table = table.assign(total=0.1 * table.age + table.dose / 3, ones=7.3)
    columns = COLUMNS | {"total": {}, "ones": {}, "stage": {"values": ["I", "II", "III", "IV"]}}

    run = fitted(tmp_path, table, objective, columns=columns)

    assert blank(run) - {"(intercept)"} == {"age", "dose", "total", "ones", "stage=IV"}
    assert all(words in said(run) for words in ("ones: it is constant", "total: collinear", "IV: no row"))
    kept = ["sex=M", "stage=II", "stage=III"]
    np.testing.assert_allclose(estimates(run).loc[kept], estimates(fitted(tmp_path, table, objective)).loc[kept], 1e-5)


def test_cox_cannot_estimate_what_differs_only_between_clients(tmp_path):
    table = study()
    run = fitted(tmp_path, table.assign(urban=(table.site < "C") * 1), "survival", columns=COLUMNS | {"urban": {}})
    assert blank(run) == {"urban"}
    assert "constant within each client" in said(run)


@pytest.mark.parametrize("usual", [0, 1])
def test_neither_estimates_nor_the_model_describe_two_patients(tmp_path, usual):
    table = study().assign(rare=usual)
    table.loc[:1, ["rare", "score"]] = 1 - usual, 7.5
    peer = smf.ols(f"score ~ {FORMULA} + rare", table).fit()

    run = fitted(tmp_path, table, "regression", columns=COLUMNS | {"rare": {}})

    assert blank(run) == {"rare", *["(intercept)"] * usual}
    assert_same(run, peer.params, peer.bse[["age", "sex[T.M]"]])
    both = run.model(torch.tensor([[60.0, 5, 0, 0, 0], [60, 5, 0, 0, 1]]))[:, 0]
    common = peer.predict({"age": 60, "dose": 5, "sex": "F", "stage": "I", "rare": usual})[0]
    assert both.tolist() == pytest.approx([common] * 2)


def test_a_fit_that_has_not_converged_shows_no_estimate(tmp_path):
    run = fitted(tmp_path, study(), rounds=2)
    assert estimates(run).isna().all().all()
    assert "has not converged. Resume with more rounds than 2" in said(run)


def test_a_small_count_of_rows_left_out_cannot_be_found_by_subtraction(tmp_path):
    table = study()
    table.loc[:1, "died"] = None
    flow = list(flow_of(fitted(tmp_path, table)).values())
    assert flow == ["599 to 602", "1 to 4", 0, 598]


@pytest.mark.parametrize(
    ("change", "objective", "message"),
    [
        (lambda table: table.assign(died=(table.index < 4) * 1), "binary", 'too few events: fewer than 5.*died = "1"'),
        (lambda table: table.assign(event=(table.index < 3) * 1), "survival", "too few events"),
        (lambda table: table.assign(score=table.age / 16 - 4), "regression", "give score exactly"),
        (lambda table: table[table.stage != "I"], "binary", 'stage: fewer than 5 patients .* reference, "I"'),
    ],
)
def test_a_study_that_cannot_be_fitted_stops_with_the_cause(tmp_path, change, objective, message):
    with pytest.raises(RunError, match=message):
        fitted(tmp_path, change(study()), objective)


@pytest.mark.parametrize(
    ("objective", "algorithm", "options", "message"),
    [
        ("binary", {"terms": ["age", "weight"]}, {}, 'algorithm.terms: "weight".*\n.*age, dose, sex, stage'),
        ("binary", {"splines": {"sex": [1, 2, 3]}}, {}, 'algorithm.splines: "sex"'),
        ("binary", {"splines": {"age": [50, 80, 60]}}, {}, "must rise"),
        ("binary", {"interactions": [["age", "age"]]}, {}, "named twice"),
        ("binary", {"name": "cox"}, {}, 'name = "glm"'),
        ("survival", {"name": "glm"}, {}, 'name = "cox"'),
        ("survival", {"by": "age"}, {}, 'algorithm.by: "age"'),
        ("binary", {}, {"columns": {"age": {"values": list(range(400))}}}, "400 coefficients"),
        ("regression", {}, {"app": {"columns": COLUMNS}, "privacy": {}}, "needs a range"),
        ("count", {}, {"app": {"columns": COLUMNS}, "privacy": {}}, "needs a range"),
    ],
)
def test_a_model_that_makes_no_sense_is_refused_before_the_run(tmp_path, objective, algorithm, options, message):
    with pytest.raises(InputError, match=message):
        fitted(tmp_path, study(), objective, algorithm, **options)
