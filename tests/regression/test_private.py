import numpy as np
import pytest
import torch
from statsmodels.duration.survfunc import SurvfuncRight

from fedcore.api import Outer, State
from fedcore.server.forecast import too_small
from fedcore.simulation import population
from fedcore.trusted.contract import Contract
from tests.support.studies import OUTCOMES, TRUTH, estimates, exhibit, fitted, job_for, study

SHARED = {"noise": "distributed"}


def truth_of(objective):
    return {f"ward ~ {term}": value for term, value in TRUTH.items()} if objective == "multiclass" else TRUTH


@pytest.mark.parametrize("objective", OUTCOMES)
def test_no_row_needs_clipping_and_its_weight_does_not_depend_on_its_outcome(tmp_path, objective):
    job = job_for(tmp_path, study(400), objective, {"interactions": [["age", "sex"]]}, privacy=SHARED)
    rows = population.load(job)["A"].train
    inputs, targets = rows.batch(torch.arange(len(rows)))
    algorithm = Contract.of(job).algorithms[0]
    fit, given = algorithm.fit(), algorithm.ask(algorithm.init({}), "step")
    torch.manual_seed(0)
    step = given.extra["step"] | {"next": 0.002 * torch.randn(fit.count, dtype=torch.float64)}
    design = fit.family.design(fit.terms.matrix(inputs))
    others = targets.flip(0) if objective != "count" else torch.stack([targets[:, 0].flip(0), targets[:, 1]], 1)
    weights = []

    for outcomes in (targets, others):
        sums = fit.derivatives(State(given.model, {"step": step}), inputs, outcomes)
        curved = sums["information"]
        sizes = (
            curved.left.norm(dim=1) * curved.right.norm(dim=1) if isinstance(curved, Outer) else curved.norm(dim=(1, 2))
        )
        assert max(sizes.max(), sums["score"].norm(dim=1).max()) <= 1 + 1e-9
        plain = (fit.family.residuals(design @ step["next"], outcomes.double())[:, :, None] * design).sum(1)
        weights.append(sums["score"].norm(dim=1) / plain.norm(dim=1))

    torch.testing.assert_close(*weights)
    assert weights[0].max() > 1.5 * weights[0].min()


@pytest.mark.parametrize("objective", OUTCOMES)
def test_with_rows_enough_the_intervals_are_narrow_and_lie_round_the_truth(tmp_path, objective):
    run, truth = fitted(tmp_path, study(8000), objective, privacy=SHARED | {"epsilon": 3}), truth_of(objective)
    found = estimates(run).loc[list(truth)]

    assert (np.abs(found.estimate - list(truth.values())) < 3 * found.std_error).all()
    assert found.p_value.iloc[0] < 1e-4
    assert run.summary["privacy"]["epsilon"] == pytest.approx(3)
    assert "weighted" in exhibit(run, "methods")["text"]


@pytest.mark.parametrize("objective", OUTCOMES)
def test_what_the_budget_cannot_resolve_gets_a_wide_interval(tmp_path, objective):
    run, truth = fitted(tmp_path, study(300), objective, privacy={"epsilon": 0.3}), truth_of(objective)
    found = estimates(run).loc[list(truth)]

    assert (found.conf_low < 0).all()
    assert (found.conf_high > np.abs(list(truth.values()))).all()


def test_cox_says_that_it_is_in_discrete_time_and_its_bands_hold_the_exact_curves(tmp_path):
    table = study(8000)
    run = fitted(tmp_path, table, "survival", {"by": "sex"}, privacy=SHARED | {"epsilon": 3})

    assert exhibit(run, "estimates")["title"].startswith("Discrete-time")
    assert "p < 0.001" in exhibit(run, "survival")["note"]
    for group in exhibit(run, "survival")["groups"]:
        peer = SurvfuncRight(table.days[table.sex == group["name"]], table.event[table.sex == group["name"]])
        exact = peer.surv_prob[np.searchsorted(peer.surv_times, group["times"][1:], side="right") - 1]
        assert len(exact) == 8
        assert ((group["low"][1:] < exact) & (exact < group["high"][1:])).all()
        assert np.subtract(group["high"], group["low"]).max() < 0.1


def test_too_few_rows_for_the_budget_get_a_warning_that_names_statistics(tmp_path):
    contract = Contract.of(job_for(tmp_path, study(), privacy=SHARED))
    assert 'jobs.without_dp = "statistics"' in too_small(contract, 20, 500)
    assert too_small(contract, 20, 20_000) is None
