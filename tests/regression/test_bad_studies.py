"""Each fault names the term and the cure, and no estimate is given for it."""

import numpy as np
import pytest
import statsmodels.formula.api as smf
import torch
from scipy.special import expit
from statsmodels.genmod.families import Binomial

from fedcore.api import InputError, RunError
from tests.support.studies import COLUMNS, FORMULA, assert_same, estimates, exhibit, fitted, flow_of, study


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


@pytest.mark.parametrize("formula", ["dose", FORMULA])
def test_a_skewed_predictor_with_a_steep_effect_is_not_taken_for_separation(tmp_path, formula):
    random = np.random.default_rng(0)
    table = study().assign(dose=(random.lognormal(0, 3, 600) * 64).round() / 64)
    table["died"] = random.binomial(1, expit(table.dose / 2 - 2))
    peer = smf.glm(f"died ~ {formula}", table, family=Binomial()).fit(tol=1e-13)

    run = fitted(tmp_path, table, "binary", {"terms": formula.split(" + ")}, columns=COLUMNS | {"dose": {}})

    assert_same(run, peer.params, peer.bse)


def test_a_rare_term_with_only_events_gets_no_estimate(tmp_path):
    table = study(3000).assign(died=lambda rows: rows.died * (rows.index % 10 == 0), rare=0)
    table.loc[:5, ["rare", "died"]] = 1
    assert blank(fitted(tmp_path, table, columns=COLUMNS | {"rare": {}})) == {"rare"}


@pytest.mark.parametrize("objective", ["binary", "survival"])
def test_collinear_and_constant_terms_get_no_estimate_and_change_no_other(tmp_path, objective):
    table = study()
    table = table.assign(total=0.1 * table.age + table.dose / 3, ones=7.3)
    columns = COLUMNS | {"total": {}, "ones": {}, "stage": {"values": ["I", "II", "III", "IV"]}}

    run = fitted(tmp_path, table, objective, columns=columns)

    assert blank(run) == {"age", "dose", "total", "ones", "stage=IV"}
    assert all(words in said(run) for words in ("ones: it is constant", "total: collinear", "IV: no row"))
    kept = ["sex=M", "stage=II", "stage=III"]
    np.testing.assert_allclose(estimates(run).loc[kept], estimates(fitted(tmp_path, table, objective)).loc[kept], 1e-5)


def test_cox_cannot_estimate_what_differs_only_between_clients(tmp_path):
    table = study()
    run = fitted(tmp_path, table.assign(urban=(table.site < "C") * 1), "survival", columns=COLUMNS | {"urban": {}})
    assert blank(run) == {"urban"}
    assert "constant within each client" in said(run)


@pytest.mark.parametrize("usual", [0, 1, 7])
def test_neither_estimates_nor_the_model_describe_two_patients(tmp_path, usual):
    table = study().assign(rare=usual)
    table.loc[:1, ["rare", "score"]] = 1 - usual, 7.5
    peer = smf.ols(f"score ~ {FORMULA} + rare", table).fit()

    run = fitted(tmp_path, table, "regression", columns=COLUMNS | {"rare": {}})

    assert blank(run) == {"rare", *["(intercept)"] * bool(usual)}
    assert_same(run, peer.params, peer.bse[["age", "sex[T.M]"]])
    both = run.model(torch.tensor([[60.0, 5, 0, 0, usual], [60, 5, 0, 0, 1 - usual]]))[:, 0]
    common = peer.predict(table[:1].assign(age=60, dose=5, sex="F", stage="I", rare=usual))[0]
    assert both.tolist() == pytest.approx([common] * 2)


@pytest.mark.parametrize(
    ("few", "interaction", "message"),
    [
        ({"sex": "M", "stage": "I"}, ["sex", "stage"], "fewer than 5 patients .* have sex=M, stage=I,"),
        ({"sex": "F", "insured": 0}, ["sex", "insured", "age"], "have sex=F, insured=0,"),
        ({"insured": 0}, ["insured", "age"], "have insured=0,"),
    ],
)
def test_an_interaction_whose_other_terms_would_describe_two_patients_is_refused(tmp_path, few, interaction, message):
    table = study().assign(insured=np.arange(600) % 2)
    table = table.drop(table.index[(table[list(few)] == list(few.values())).all(axis=1)][2:])
    with pytest.raises(RunError, match=message):
        fitted(tmp_path, table, "regression", {"interactions": [interaction]}, columns=COLUMNS | {"insured": {}})


def test_a_rare_value_in_an_interaction_only_hides_its_own_terms(tmp_path):
    table = study()
    table = table.drop(table[table.stage == "III"].groupby("sex").tail(-1).index)
    run = fitted(tmp_path, table, "regression", {"interactions": [["sex", "stage"]]})
    assert blank(run) == {"stage=III", "sex=M:stage=III"}


def test_a_fit_that_has_not_converged_shows_no_estimate(tmp_path):
    run = fitted(tmp_path, study(), rounds=2)
    assert estimates(run).isna().all().all()
    assert "has not converged. Resume with more rounds than 2" in said(run)


def test_a_small_count_of_rows_left_out_cannot_be_found_by_subtraction(tmp_path):
    table = study()
    table.loc[:1, "died"] = None
    table.loc[2:4, "age"] = None

    run = fitted(tmp_path, table)

    assert list(flow_of(run).values()) == ["597 to 603", "1 to 4", "1 to 4", 595]
    assert "; 1 to 4 more lacked a predictor" in exhibit(run, "methods")["text"]


def test_the_count_of_events_does_not_show_that_two_patients_had_none(tmp_path):
    run = fitted(tmp_path, study().assign(event=(np.arange(600) > 1) * 1), "survival")
    assert "600 rows, among them over 595 patients with the event" in exhibit(run, "estimates")["note"]


@pytest.mark.parametrize(
    ("change", "objective", "message"),
    [
        (lambda table: table.assign(died=(table.index < 4) * 1), "binary", 'too few events: fewer than 5.*died = "1"'),
        (lambda table: table.assign(event=(table.index < 3) * 1), "survival", "too few events"),
        (lambda table: table.assign(score=table.age / 16 - 4), "regression", "give score exactly"),
        (lambda table: table.assign(score=(table.index < 2) + 5), "regression", "score: fewer than 5 patients differ"),
        (lambda table: table.assign(score=table.score / 1e13), "regression", "score: its values are too small"),
        (lambda table: table.assign(dose=table.dose / 1e14), "binary", "dose: its values are too small"),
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
