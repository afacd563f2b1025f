"""Scores under DP are unbiased and their intervals honest, or they are called lost."""

import json
import re
import runpy
import statistics
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit
from sklearn.metrics import average_precision_score, roc_auc_score

from fedcore import Job, simulate
from fedcore.api import jobfile
from fedcore.results.exhibits import intervals_of, of_app
from fedcore.trusted.contract import Contract
from fedcore.trusted.secagg.layout import ROWS
from fedcore_clients.tabular import Tabular
from tests.support.commands import fedcore

BENCHMARK = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks" / "released_scores.py"))
COLUMNS = {"x": {"min": -4, "max": 4}}
BINARY = Tabular(label="y", columns=COLUMNS)
SURVIVAL = Tabular(label="y", objective="survival", time="t", columns=COLUMNS | {"t": {"min": 0, "max": 8}})


def batch(scores, risks, random):
    return torch.tensor(scores[:, None]), torch.tensor(random.random(len(scores)) < risks).long()


@pytest.mark.parametrize("name", ["auroc", "c_index"])
@pytest.mark.parametrize(
    ("share", "rows", "epsilon", "widest"), [(0.1, 30_000, 3, 2), (0.02, 2000, 1000, 1.5), (0.4, 2000, 1, 7)]
)
def test_the_released_interval_holds_the_exact_score(name, share, rows, epsilon, widest):
    cell = BENCHMARK["measure"](name, share, rows, epsilon, draws=10)
    assert cell.held >= 9 and cell.width <= widest
    assert statistics.fmean(cell.scores) == pytest.approx(cell.exact, abs=0.02 if epsilon == 1 else 0.005)


@pytest.mark.parametrize("name", ["auroc", "c_index"])
def test_a_narrow_range_of_scores_is_ranked_and_one_narrower_than_any_bin_is_lost(name):
    narrow, narrowest = (BENCHMARK["measure"](name, 0.1, 4000, 1000, 2, squeeze=each) for each in (0.05, 1e-4))
    assert narrow.held == 2 and narrow.worst < 0.01
    assert not narrowest.scores


def test_the_benchmarks_exact_score_is_scikit_learns():
    scores, events, times = BENCHMARK["patients"]("auroc", 0.1, 500)
    assert BENCHMARK["exactly"](scores, events, times)[0] == pytest.approx(roc_auc_score(events, scores))


SHAPES = {
    "rare": lambda x: (1.2 * x - 3.5, expit(1.2 * x - 3.5)),
    "shrunken": lambda x: (0.3 * x - 3, expit(1.2 * x - 3)),
    "a few scores": lambda x: (0.4 * x.round() - 2.5, expit(x - 2.5)),
    "useless": lambda x: (1.2 * x - 3, 0.1),
    "backwards": lambda x: (-x - 3, expit(x - 2.5)),
    "a floor of risk": lambda x: (1.2 * x - 3, 0.04 + 0.9 * expit(1.2 * x - 4)),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_auroc_is_right_on_average_for_any_shape_of_scores(add_up, shape):
    random, errors = np.random.default_rng(0), []
    for seed in range(40):
        outputs, targets = batch(*SHAPES[shape](random.normal(size=4000)), random)
        released = BINARY.summarize(add_up(BINARY.metrics(True), outputs, targets, 2.0, seed))
        errors.append(released["auroc"] - roc_auc_score(targets, outputs))
    assert abs(np.mean(errors)) < 0.006 and np.std(errors) < 0.02


def test_the_c_index_interval_allows_for_times_that_are_tied(add_up):
    random = np.random.default_rng(0)
    scores = random.normal(size=6000)
    times = np.ceil(4 * random.exponential(size=6000) / np.exp(scores))
    events, times = times < 8, times.clip(max=8)
    outputs = SURVIVAL.model().head(torch.tensor(scores[:, None]).float()).detach()
    totals = add_up(SURVIVAL.metrics(True), outputs, torch.tensor(np.column_stack([events, times])), 0.05)
    low, high = SURVIVAL.intervals(totals)["c_index"]
    assert low < BENCHMARK["exactly"](scores, events, times)[0] < high < low + 0.05


@pytest.mark.parametrize(("spread", "noise"), [(1.2, 3.0), (1.2, 0.05), (0.05, 3.0)])
def test_the_calibration_curve_of_true_risks_lies_on_the_diagonal(add_up, spread, noise):
    random, predicted, observed, errors = np.random.default_rng(0), [], [], []
    for seed in range(8):
        scores = spread * random.normal(size=20_000) - 3
        outputs, targets = batch(scores, expit(scores), random)
        totals = add_up(BINARY.metrics(True), outputs, targets, noise, seed)
        shown = {each.title: each for each in BINARY.exhibits(BINARY.model(), totals, 0)}
        predicted, observed = [*predicted, *shown["Calibration"].x], [*observed, *shown["Calibration"].y]
        [precision] = (row[1] for row in shown["Performance"].rows if row[0] == "Average precision")
        errors += [] if precision is None else [precision - average_precision_score(targets, outputs)]
    assert np.mean(np.divide(observed, predicted)) == pytest.approx(1, abs=0.05)
    assert not errors if spread < 1 else np.mean(errors) == pytest.approx(0, abs=0.015), errors


@pytest.mark.parametrize(("app", "name", "sums"), [(BINARY, "auroc", "scores"), (SURVIVAL, "c_index", "order")])
def test_totals_with_the_bins_of_the_first_release_are_still_read(app, name, sums):
    declared = Contract.of(Job(app=app, privacy={"epsilon": 3})).clauses["evaluation"]
    if app is BINARY:
        counts = torch.tensor([[0, 0, 0, 0, 900, 300, 0, 0, 0, 0], [0, 0, 0, 0, 300, 900, 0, 0, 0, 0]])
        values = {"loss": torch.tensor([1400.0]), "brier": torch.tensor([480.0])}
    else:
        counts, values = torch.zeros(2, 9, 6), {}
        counts[0, 8, 2:4], counts[1, 0, 2:4] = torch.tensor([9000, 3000]), torch.tensor([300, 900])
    totals = declared.totals(values | {sums: counts.double().ravel(), ROWS: counts.sum()[None]}, noises=1)
    intervals, exhibits = intervals_of(app, totals, {name: 0.75}, {name: 0.01}), of_app(app, app.model(), totals, 0)
    assert intervals[name][0] < 0.75 < intervals[name][1] and len(exhibits) > 1


def test_a_score_that_is_lost_in_the_noise_is_called_so_and_never_printed(save, tmp_path):
    x = np.random.default_rng(0).normal(size=1200)
    simulation = {"data": save(pd.DataFrame({"x": x, "y": (x > 2.1).astype(int)})), "clients": 3, "seeded_noise": True}
    job = Job(rounds=2, app=BINARY.model_copy(update={"test_fraction": 0.5}), privacy={}, simulation=simulation)
    (tmp_path / "job.toml").write_text(jobfile.dumps(job), encoding="utf-8")
    trained = fedcore("simulate", tmp_path / "job.toml", "--out", run := tmp_path / "run")
    summary, last = json.loads((run / "summary.json").read_text()), (run / "metrics.jsonl").read_text().splitlines()[-1]
    assert "auroc" in summary["lost_in_noise"] and "accuracy" in summary["metrics"]
    assert "auroc" not in summary["metrics"] | summary["intervals"] | json.loads(last)["metrics"]
    for text in (trained.out, fedcore("evaluate", run).out, (run / "report.html").read_text(encoding="utf-8")):
        assert "Lost in the privacy noise, and so not shown: auroc" in " ".join(text.split())
        assert re.search(r"noise +lost |lost in the noise", text)
    assert re.search(r"AUROC[\w ,]* lost in the privacy noise\. On about", text)


def test_the_ranking_is_drawn_unless_its_score_is_lost(save):
    x = np.random.default_rng(0).normal(size=1200)
    simulation = {"data": save(pd.DataFrame({"x": x, "y": (x > 1).astype(int)})), "clients": 3, "seeded_noise": True}

    class Strict(Tabular):
        def noise_limits(self, totals):
            return {"auroc": 0.0}

    for app, is_drawn in ((BINARY, True), (Strict(label="y", columns=COLUMNS), False)):
        run = simulate(Job(rounds=2, app=app, privacy={"epsilon": 20}, simulation=simulation))
        titles = {exhibit["title"] for exhibit in run.exhibits}
        assert ("auroc" in run.metrics) == ("ROC curve" in titles) == ("Precision and recall" in titles) == is_drawn


def test_the_intervals_of_rates_allow_for_rows_that_the_noise_hides(add_up):
    random, held = np.random.default_rng(0), []
    population = 1.2 * random.normal(size=500_000) - 2.7
    risks, flagged = expit(population), population > 0
    true = {
        "Sensitivity (recall)": risks[flagged].sum() / risks.sum(),
        "Specificity": (1 - risks)[~flagged].sum() / (1 - risks).sum(),
    }
    for seed, scores in enumerate(population[:60_000].reshape(30, -1)):
        totals = add_up(BINARY.metrics(True), *batch(scores, expit(scores), random), 10.0, seed)
        rates = BINARY.exhibits(BINARY.model(), totals, 0)[-2].rows[:2]
        held += [low <= true[name] <= high for name, score, low, high in rates if score is not None]
    assert len(held) > 50 and np.mean(held) >= 0.9
