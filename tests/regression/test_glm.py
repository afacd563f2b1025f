import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from statsmodels.genmod.families import Binomial, Poisson

from fedcore import simulate
from fedcore.simulation import population
from fedcore.testing import check_algorithm
from fedcore.trusted.examples import folds
from tests.support.studies import (
    COLUMNS,
    FORMULA,
    assert_same,
    estimates,
    exhibit,
    fitted,
    flow_of,
    job_for,
    our_name,
    study,
)

PEERS = {
    "binary": lambda table, **how: smf.logit(f"died ~ {FORMULA}", table).fit(disp=0, tol=1e-12, **how),
    "regression": lambda table, **how: smf.ols(f"score ~ {FORMULA}", table).fit(**how),
    "count": lambda table, **how: smf.poisson(f"falls ~ {FORMULA}", table, exposure=table.years).fit(disp=0, **how),
}


@pytest.mark.parametrize("objective", PEERS)
def test_estimates_intervals_and_p_values_are_those_of_statsmodels_under_masks(tmp_path, objective):
    table = study()
    run, peer = fitted(tmp_path, table, objective, simulation={"masks": True}), PEERS[objective](table)

    assert_same(run, peer.params, peer.bse)
    ours = estimates(run).loc[[our_name(name) for name in peer.params.index]]
    np.testing.assert_allclose(ours[["conf_low", "conf_high"]], peer.conf_int(), atol=1e-5)
    np.testing.assert_allclose(ours.p_value, peer.pvalues, rtol=1e-3)


def test_a_multinomial_model_compares_each_class_with_the_first(tmp_path):
    table = study()
    coded = table.assign(ward=table.ward.map({"home": 0, "ward": 1, "icu": 2}))
    peer = smf.mnlogit(f"ward ~ {FORMULA}", coded).fit(disp=0)
    names = [f"{ward} ~ {term}" for ward in ("ward", "icu") for term in peer.params.index]

    run = fitted(tmp_path, table, "multiclass")

    assert_same(run, *(pd.Series(each.to_numpy().T.ravel(), names) for each in (peer.params, peer.bse)))


@pytest.mark.parametrize("objective", PEERS)
def test_errors_are_clustered_by_patient(tmp_path, objective):
    table = study(900, visits=3)
    peer = PEERS[objective](table, cov_type="cluster", cov_kwds={"groups": pd.factorize(table.id)[0]})

    assert_same(fitted(tmp_path, table, objective, app={"patient": "id"}), peer.params, peer.bse)
    assert (peer.bse > 1.15 * PEERS[objective](table).bse).all()


def test_robust_errors_are_the_sandwichs(tmp_path):
    peer = PEERS["regression"](table := study(), cov_type="HC1")
    assert_same(fitted(tmp_path, table, "regression", {"robust": True}), peer.params, peer.bse)


def test_overdispersed_counts_are_pointed_out(tmp_path):
    table = study()
    table["falls"] = (table.falls * 3).clip(upper=25)
    peer = smf.glm(f"falls ~ {FORMULA}", table, family=Poisson(), exposure=table.years).fit()

    note = exhibit(fitted(tmp_path, table, "count"), "estimates")["note"]

    assert f"vary {peer.pearson_chi2 / peer.df_resid:.1f} times as much" in note


def test_interactions_and_splines_give_the_fit_of_patsys_natural_spline(tmp_path):
    table = study()
    spline = "cr(age, knots=[60, 70], lower_bound=18, upper_bound=100, constraints='center')"
    peer = smf.logit(f"died ~ {spline} + dose * stage + sex", table).fit(disp=0)
    options = {"splines": {"age": [18, 60, 70, 100]}, "interactions": [["dose", "stage"]]}

    run = fitted(tmp_path, table, "binary", options)

    assert_same(run, peer.params, peer.bse[["dose", "dose:stage[T.II]", "dose:stage[T.III]", "sex[T.M]"]])
    assert list(estimates(run).index[1:4]) == ["age", "age'", "age''"]


def test_a_far_outlier_is_used_as_it_is(tmp_path):
    table = study()
    table.loc[0, "dose"] = 300
    peer = PEERS["regression"](table)
    assert_same(fitted(tmp_path, table, "regression", columns=COLUMNS | {"dose": {}}), peer.params, peer.bse)


def test_a_step_that_overshoots_is_taken_back(tmp_path):
    table = study()
    table["dose"] = np.exp(table.dose - 5).round(2)
    table["falls"] = np.random.default_rng(0).poisson(table.years * np.exp(0.06 * table.dose - 2))
    peer = smf.glm(f"falls ~ {FORMULA}", table, family=Poisson(), exposure=table.years).fit(tol=1e-12)

    run = fitted(tmp_path, table, "count", app={"columns": COLUMNS | {"dose": {}}})

    assert_same(run, peer.params, peer.bse, tolerance=1e-3)


def test_a_rare_term_with_a_large_effect_costs_few_more_steps(tmp_path):
    table = study(6000).assign(died=lambda rows: rows.died * (rows.index % 15 == 0), rare=0)
    table.loc[:7, "rare"] = table.loc[:3, "died"] = 1
    peer = smf.glm(f"died ~ {FORMULA} + rare", table, family=Binomial()).fit(tol=1e-13)

    assert_same(fitted(tmp_path, table, columns=COLUMNS | {"rare": {}}, rounds=8), peer.params, peer.bse)


def test_a_generous_range_for_the_label_changes_nothing(tmp_path):
    peer = PEERS["regression"](table := study())
    run = fitted(tmp_path, table, "regression", app={"columns": COLUMNS | {"score": {"min": -10, "max": 1e9}}})
    assert_same(run, peer.params, peer.bse)


def test_with_no_folds_the_report_says_that_rows_were_held_out(tmp_path):
    run = fitted(tmp_path, study(), "binary", {"folds": 0})
    assert flow_of(run)["Rows read, less the test rows"] == 600 - run.summary["test_rows"] < 550
    assert "About 20% of the patients were left out of the fit" in exhibit(run, "methods")["text"]


def holed():
    table = study()
    table.loc[:59, "age"] = table.loc[40:119, "stage"] = None
    return table


def test_incomplete_rows_are_left_out_and_counted(tmp_path):
    table = holed()
    table.loc[590:, "died"] = None
    run, peer = fitted(tmp_path, table), PEERS["binary"](table)

    assert_same(run, peer.params, peer.bse)
    flow = flow_of(run)
    assert (flow["Lacking a predictor"], flow["Analysed"]) == (120, 470)
    assert run.model(torch.full((1, 4), torch.nan)).isfinite().all()


def test_a_missing_indicator_keeps_every_row(tmp_path):
    table = holed()
    filled = table.fillna({"age": 0, "stage": "unknown"}).assign(no_age=table.age.isna())
    peer = smf.logit(f"died ~ {FORMULA} + no_age", filled).fit(disp=0)

    run = fitted(tmp_path, table, "binary", {"missing": "indicator"})

    assert_same(run, peer.params, peer.bse[["Intercept", "age", "dose", "sex[T.M]", "stage[T.III]"]])
    assert [term for term in estimates(run).index if "missing" in term] == ["age=(missing)", "stage=(missing)"]


def test_the_ridge_is_scikit_learns_on_standardised_terms(tmp_path):
    table = study()
    terms = pd.get_dummies(table[list(COLUMNS)], drop_first=True).astype(float)
    peer = LogisticRegression(C=1 / 30, tol=1e-10).fit((terms - terms.mean()) / terms.std(ddof=0), table.died)

    ours = estimates(fitted(tmp_path, table, "binary", {"ridge": 30})).estimate[1:]

    np.testing.assert_allclose(ours, peer.coef_[0] / terms.std(ddof=0), rtol=1e-4)


def test_scores_come_from_cross_validation_by_patient(tmp_path):
    job = job_for(tmp_path, study(600, visits=2), app={"patient": "id"})
    parts = []
    for data in population.load(job).values():
        inputs, targets = data.train.batch(torch.arange(len(data.train)))
        patients = [data.train.units[row] for row in data.train.rows]
        part = pd.DataFrame(inputs.double().numpy(), columns=list(COLUMNS))
        parts.append(part.assign(died=targets.numpy(), fold=folds(data.train, 5, job.seed).numpy(), id=patients))
    rows = pd.concat(parts, ignore_index=True)
    model = "died ~ age + dose + sex + C(stage)"
    risks = pd.concat(
        smf.logit(model, rows[rows.fold != n]).fit(disp=0).predict(own) for n, own in rows.groupby("fold")
    )

    run = simulate(job)

    assert rows.groupby("id").fold.nunique().max() == 1
    assert (run.summary["test_rows"], run.summary["folds"]) == (600, 5)
    assert run.metrics["auroc"] == pytest.approx(roc_auc_score(rows.died, risks.sort_index()), abs=5e-4)
    assert run.metrics["loss"] == pytest.approx(-np.log(np.abs(1 - rows.died - risks)).mean(), abs=1e-4)


@pytest.mark.parametrize("objective", ["binary", "survival"])
def test_it_keeps_the_contract_of_an_algorithm(tmp_path, objective):
    check_algorithm(job_for(tmp_path, study(), objective))
