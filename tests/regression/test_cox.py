import numpy as np
import pandas as pd
import pytest
import torch
from statsmodels.duration.hazard_regression import PHReg
from statsmodels.duration.survfunc import SurvfuncRight, survdiff

from fedcore import simulate
from fedcore.api import InputError, RunError
from fedcore.disk import checkpoint
from fedcore.simulation.resuming import Checkpoint
from fedcore.trusted.contract import Contract
from tests.support.studies import COLUMNS, FORMULA, assert_same, estimates, exhibit, fitted, job_for, study


def peer_of(table, **how):
    model = PHReg.from_formula(f"days ~ {FORMULA}", table, status=table.event, strata=table.site, ties="efron")
    fit = model.fit(**how)
    return pd.Series(fit.params, model.exog_names), pd.Series(fit.bse, model.exog_names)


@pytest.mark.parametrize("coarseness", [1, 50])
def test_estimates_are_those_of_a_stratified_model_with_efrons_ties(tmp_path, coarseness):
    table = study()
    table["days"] = np.ceil(table.days / coarseness) * coarseness

    run = fitted(tmp_path, table, "survival", simulation={"masks": True})

    assert_same(run, *peer_of(table))
    assert "(intercept)" not in estimates(run).index


def test_clustered_errors_are_those_of_leaving_each_patient_out(tmp_path):
    """The sandwich is the infinitesimal jackknife, so it is taken here from the slopes of a weighted likelihood."""
    table = study(240, visits=2)
    table["days"] = np.ceil(table.days / 40) * 40
    run = fitted(tmp_path, table, "survival", app={"patient": "id"})
    terms = torch.tensor(pd.get_dummies(table[["age", "dose", "sex", "stage"]], drop_first=True).to_numpy(float))
    patients = torch.tensor(pd.factorize(table.id)[0])

    def likelihood(beta, weights):
        eta, weight, total = terms @ beta, weights[patients], 0.0
        for (site, day), tied in table[table.event == 1].groupby(["site", "days"]).groups.items():
            dead, alive = list(tied), list(table.index[(table.site == site) & (table.days >= day)])
            gone = torch.arange(len(dead)) / len(dead) * (weight * eta.exp())[dead].sum()
            logs = ((weight * eta.exp())[alive].sum() - gone).log()
            total += (weight * eta)[dead].sum() - weight[dead].mean() * logs.sum()
        return total

    point = torch.tensor(estimates(run).estimate.to_numpy()), torch.ones(120, dtype=torch.float64)
    curvature, pulls = torch.func.jacrev(torch.func.grad(likelihood), (0, 1))(*point)

    np.testing.assert_allclose(estimates(run).std_error, torch.linalg.solve(curvature, pulls).norm(dim=1), rtol=1e-4)


@pytest.mark.parametrize("event", [0, 1])
def test_an_outlier_that_outweighs_every_other_row_until_it_leaves_changes_nothing(tmp_path, event):
    table = study()
    table.loc[0, ["dose", "days", "event"]] = -9999, 0, event
    assert_same(fitted(tmp_path, table, "survival", columns=COLUMNS | {"dose": {}}), *peer_of(table[1:]))


def test_a_run_that_is_extended_ends_as_a_whole_one_and_sums_by_time_once(tmp_path):
    job, whole = job_for(tmp_path, study(), "survival"), fitted(tmp_path, study(), "survival")
    short = simulate(job.model_copy(update={"rounds": 2}), out=tmp_path / "run")
    longer = simulate(job, out=tmp_path / "run", resume=True)

    assert short.metrics["loss"] == pytest.approx(whole.metrics["loss"], rel=0.02)
    assert longer.exhibits == whole.exhibits
    torch.testing.assert_close(longer.model.state_dict(), whole.model.state_dict())
    assert Contract.of(job).clauses["baseline"].times == 1


def test_a_finished_runs_checkpoint_holds_no_counts_by_time_and_still_resumes(tmp_path):
    job = job_for(tmp_path, study(), "survival")
    run = simulate(job, out=tmp_path / "run")

    kept = checkpoint.read(tmp_path / "run" / "checkpoint", Checkpoint, "").server
    again = simulate(job.model_copy(update={"rounds": 40}), out=tmp_path / "run", resume=True)

    assert (kept.sums, kept.extra) == ({}, {"step": {"converged": True}})
    assert (again.exhibits, again.metrics) == (run.exhibits, run.metrics)


def test_a_grid_that_ends_before_the_events_is_refused(tmp_path):
    with pytest.raises(RunError, match=r"algorithm\.grid: too few events"):
        fitted(tmp_path, study(), "survival", {"grid": 0.001})


def curves_of(folder, table, min_cell=0, **options):
    run = fitted(folder, table, "survival", {"by": "stage"} | options, stats={"min_cell": min_cell})
    return exhibit(run, "survival")


def kaplan_meier(rows, times):
    peer = SurvfuncRight(rows.days, rows.event)
    places = np.searchsorted(peer.surv_times, times, side="right")
    return np.append(1, peer.surv_prob)[places], np.append(0, peer.surv_prob_se)[places]


def test_curves_bands_numbers_at_risk_and_the_test_are_exact_when_times_are_on_the_grid(tmp_path):
    table = study()
    table["days"] = np.ceil(table.days / 10) * 10

    figure = curves_of(tmp_path, table, grid=10)

    for group in figure["groups"]:
        rows = table[table.stage == group["name"]]
        survival, error = kaplan_meier(rows, group["times"])
        np.testing.assert_allclose(group["survival"], survival, atol=1e-9)
        factor = np.exp(1.959964 * error[1:] / survival[1:] / -np.log(survival[1:]))
        np.testing.assert_allclose(group["low"][1:], survival[1:] ** factor, atol=1e-6)
        assert group["at_risk"] == [(rows.days >= tick).sum() for tick in figure["ticks"]]
    assert f"χ² = {survdiff(table.days, table.event, table.stage)[0]:.2f} on 2 degrees" in figure["note"]


def test_by_default_a_curve_has_no_step_of_under_five_events_and_is_right_where_it_is_shown(tmp_path):
    table = study()
    for group in curves_of(tmp_path, table, min_cell=5)["groups"]:
        rows = table[table.stage == group["name"]]
        steps = np.histogram(rows.days[rows.event == 1], np.array(group["times"]) + 0.5)[0]
        assert len(steps) > 8
        assert not ((steps > 0) & (steps < 5)).any()
        np.testing.assert_allclose(group["survival"], kaplan_meier(rows, group["times"])[0], atol=0.002)


def test_predict_gives_the_risk_by_a_stated_time(tmp_path):
    table = study(4000)
    run = simulate(job_for(tmp_path, table, "survival", {"horizon": 200}))
    # Age, dose, sex and stage, with the linear predictors 0 and 1.2.
    found = run.model.predict(torch.tensor([[65.0, 5, 0, 0], [65, 5, 1, 2]]))

    np.testing.assert_allclose(found["prediction"], 1 - np.exp(-(0.5 ** (1 / 1.2)) * np.exp([0, 1.2])), atol=0.025)
    assert found["by_time"].tolist() == [200, 200]
    assert 0.63 < run.metrics["c_index"] < 0.69


def test_no_risk_is_given_past_the_end_of_follow_up(tmp_path):
    run = fitted(tmp_path, study(), "survival", {"horizon": 900})
    with pytest.raises(InputError, match=r"algorithm\.horizon: 900 is past"):
        run.model.predict(torch.zeros(1, 4))
