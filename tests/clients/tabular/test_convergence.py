"""An effect that is shown is the pooled fit's, and the pooled baseline is trained until it stops improving."""

import json
import re

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import log_loss
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import StandardScaler

from fedcore import Job, simulate
from fedcore.network.server.rounds import Checkpoint
from fedcore.simulation import population
from fedcore.storage.runs import RunFolder
from fedcore.trusted.examples import pooled
from fedcore_clients.tabular import Tabular
from tests.clients.tabular import test_survival
from tests.support.commands import fedcore
from tests.support.deployment import Federation

COLUMNS = {"age": {}, "ward": {"values": ["a", "b", "c", "unused"]}}
WHOLE_STEPS = {
    "rounds": 150,
    "train": {"batch_size": 10**6, "lr": 1.0},
    "strategy": {"name": "fedavgm", "momentum": 0.8},
}


def patients(objective, rows=600):
    """Ward c is rare, and has a large effect. The sites differ in age and in their outcomes."""
    random = np.random.default_rng(1)
    site, ward = random.integers(0, 3, rows), random.choice(list("abc"), rows, p=[0.6, 0.34, 0.06])
    age = random.normal(50 + 8 * site, 10).round()
    score = (age - 58) / 15 + 0.5 * (ward == "b") + 1.2 * (ward == "c") - 0.8 * (site - 1)
    y = {
        "binary": (score + random.logistic(size=rows) > 0).astype(int),
        "multiclass": np.digitize(score + random.logistic(size=rows), [-0.5, 1.5]),
        "regression": (100 * score + random.normal(0, 150, rows)).round(),
    }
    return pd.DataFrame({"site": site, "age": age, "ward": ward, "y": y[objective]})


def design(age, ward):
    return np.column_stack([age, ward == "b", ward == "c"]).astype(float)


def job_on(path, objective="binary", app=(), **options):
    app = {"name": "tabular", "label": "y", "objective": objective, "columns": COLUMNS, "test_fraction": 0} | dict(app)
    simulation = {"data": path, "split_by": "site", "masks": False}
    return Job(**{"app": app, "simulation": simulation, "evaluation": {"every": 1000}} | options)


def terms(exhibits):
    [shown] = [each for each in exhibits if each["title"] == "Coefficients"] or [{"columns": (), "rows": ()}]
    rows = [dict(zip(shown["columns"], row, strict=True)) for row in shown["rows"]]
    return {(row.get("Class"), row["Column"], row["Term"].split(",")[0]): row for row in rows}


@pytest.mark.parametrize("objective", ["binary", "regression", "multiclass"])
def test_a_default_run_shows_no_effects_and_its_advice_gives_those_of_scikit_learn(save, tmp_path, objective):
    table = patients(objective)
    simulate(job_on(save(table), objective, rounds=5), out=(first := tmp_path / "first"))
    closing = " ".join(fedcore("simulate", first / "job.toml", "--out", first, "--resume").out.split())
    for text in (closing, (first / "report.html").read_text(encoding="utf-8")):
        assert "the model was still improving" in text and "Odds ratio" not in text and "Coefficients" not in text
    flags = [part for flag in re.findall(r"--set (\S+)", closing) for part in ("--set", flag)]
    second = fedcore("simulate", first / "job.toml", "--out", tmp_path / "second", *flags)
    assert second.status == 0 and "improving" not in second.out
    shown = terms(json.loads((tmp_path / "second" / "exhibits.json").read_text())["exhibits"])

    peer = LinearRegression() if objective == "regression" else LogisticRegression(C=1e9, solver="newton-cholesky")
    peer.fit(design(table.age, table.ward), table.y)
    fits = np.column_stack([np.atleast_2d(peer.coef_), peer.intercept_])
    by_class = {"1": fits[1] - fits[0], "2": fits[2] - fits[0]} if objective == "multiclass" else {None: fits[0]}
    for name, expected in by_class.items():
        found = [shown[name, *term] for term in (("age", "per unit"), ("ward", "b"), ("ward", "c"), ("", "intercept"))]
        assert [row["Coefficient"] for row in found] == pytest.approx(expected, rel=0.01)
        assert shown[name, "ward", "unused"]["Coefficient"] is None
        assert objective == "regression" or found[2]["Odds ratio"] == pytest.approx(np.exp(expected[2]), rel=0.02)


def test_hazard_ratios_are_shown_once_they_are_those_of_a_cox_model(save):
    table = test_survival.patients(900)
    app = test_survival.survival().model_copy(update={"test_fraction": 0.0})
    options = {"app": app, "simulation": {"data": save(table), "clients": 3, "masks": False}}
    assert not terms(simulate(Job(rounds=3, **options)).exhibits)
    shown = terms(simulate(Job(**options | WHOLE_STEPS)).exhibits)
    ratios = [shown[None, *term]["Hazard ratio"] for term in (("age", "per unit"), ("arm", "drug"))]
    assert np.log(ratios) == pytest.approx(test_survival.cox(table), rel=0.03)


@pytest.mark.parametrize("train", [{"steps": 25, "lr": 1.0}, {"weight_decay": 0.05}])
def test_a_model_that_comes_to_rest_away_from_the_pooled_fit_shows_no_effects(save, train):
    run = simulate(job_on(save(patients("binary")), rounds=60, train={"batch_size": 10**6, "lr": 2.0} | train))
    assert run.history[-1]["train_loss"] == pytest.approx(run.history[-2]["train_loss"], abs=1e-6)
    assert not terms(run.exhibits) and "still improving" in run.summary["withheld"][0]


def test_a_value_whose_patients_all_have_one_outcome_has_no_odds_ratio_to_converge_to(save):
    table = patients("binary").assign(y=lambda table: table.y.mask(table.ward == "c", 1))
    run = simulate(job_on(save(table), **WHOLE_STEPS))
    assert not terms(run.exhibits) and "ward (c, against a)" in run.summary["withheld"][0]


def test_columns_that_copy_each_other_get_no_coefficient_and_the_others_add_up_to_the_prediction(save):
    table = patients("regression").assign(height=lambda table: table.index % 40, constant=7)
    table = table.assign(inches=table.height / 2.5, ward=table.ward.mask(table.index % 9 == 0))
    columns = COLUMNS | {"constant": {}, "height": {}, "inches": {}}
    run = simulate(job_on(save(table), "regression", {"columns": columns}, **WHOLE_STEPS))
    shown = {term[1:]: row["Coefficient"] for term, row in terms(run.exhibits).items()}
    assert [shown[column, "per unit"] for column in ("constant", "height", "inches")] == [None] * 3
    outputs = run.model(torch.tensor([[50, 0, 7, 0, 0], [31, 1, 7, 0, 0], [50, np.nan, 7, 0, 0]]))[:, 0].tolist()
    base, slope = shown["", "intercept"], shown["age", "per unit"]
    added = [base + 50 * slope, base + 31 * slope + shown["ward", "b"], base + 50 * slope + shown["ward", "missing"]]
    assert added == pytest.approx(outputs, rel=1e-4)


def test_under_dp_nothing_is_spent_on_the_check_and_no_effect_is_shown(save):
    app = {"columns": COLUMNS | {"age": {"min": 0, "max": 110}}}
    run = simulate(job_on(save(patients("binary")), app=app, rounds=2, privacy={"epsilon": 1000}))
    assert not terms(run.exhibits) and "under DP" in run.summary["withheld"][0]
    assert "convergence" not in run.summary["disclosure"]["shares"]


def test_a_run_that_starts_from_another_model_has_not_counted_its_patients_and_shows_no_effects(save, tmp_path):
    table = patients("regression")
    assert terms(simulate(job_on(save(table), "regression", **WHOLE_STEPS), out=tmp_path / "first").exhibits)
    alone = table[(table.ward != "c") | (table.index == table.ward.eq("c").idxmax())]
    run = simulate(job_on(save(alone), "regression", start=tmp_path / "first", rounds=1))
    assert not terms(run.exhibits) and "starts from another model" in run.summary["withheld"][0]


def test_deployed_clients_sum_the_check_under_masks_and_get_what_the_server_shows(tmp_path):
    with Federation(tmp_path) as federation:
        federation.enrol(*"abc")
        server = federation.serve(federation.job(rounds=1), "run")
        for client in federation.attend(*"abc"):
            client.result()
        assert "the model was still improving. It was furthest" in server.result()["withheld"][0]
        home = federation.client("a")
        assert home.ledger(home.policy()).statement()["releases"][-2]["kind"] == "convergence"
    [copy] = tmp_path.glob("a/runs/*/summary.json")
    assert json.loads(copy.read_text())["withheld"] == server.result()["withheld"]
    assert (tmp_path / "run" / "checkpoint").stat().st_mode & 0o777 == 0o600
    saved = RunFolder(tmp_path / "run").read_checkpoint(Checkpoint).server
    assert saved.conclusion and not (saved.sums or saved.progress.sums)


def sides(job):
    clients = population.load(job, None).values()
    parts = (pooled([getattr(data, side) for data in clients]) for side in ("train", "test"))
    return [[tensor.numpy() for tensor in part.batch(torch.arange(len(part)))] for part in parts]


def test_the_pooled_linear_baseline_is_scikit_learns_however_short_the_run(save):
    job = job_on(save(patients("binary")), app={"test_fraction": 0.3}, rounds=1, train={"lr": 1e-3})
    (x, y), (test_x, test_y) = ([design(x[:, 0], np.array(list("abc"))[x[:, 1].astype(int)]), y] for x, y in sides(job))
    peer = LogisticRegression(C=1e9, solver="newton-cholesky").fit(x, y)
    scores = simulate(job, baselines=True).summary["baselines"]
    assert scores["pooled"]["loss"] == pytest.approx(log_loss(test_y, peer.predict_proba(test_x)), abs=5e-4)
    assert scores["federated"]["loss"] > scores["pooled"]["loss"] + 0.03


def test_where_the_classes_all_but_separate_the_pooled_baseline_is_scikit_learns_penalised_fit(save):
    table = load_breast_cancer(as_frame=True).frame.assign(site=lambda table: table.index % 3)
    app = Tabular(label="target", test_fraction=0.3, columns={name: {} for name in table.columns[:-2]})
    job = job_on(save(table), rounds=1).model_copy(update={"app": app})
    (x, y), (test_x, test_y) = sides(job)
    scaled = StandardScaler().fit(x).transform
    expected = log_loss(test_y, LogisticRegression().fit(scaled(x), y).predict_proba(scaled(test_x)))
    assert simulate(job, baselines=True).summary["baselines"]["pooled"]["loss"] == pytest.approx(expected, abs=0.005)


@pytest.mark.parametrize(("noise_columns", "rounds"), [(0, 3), (30, 40)], ids=["too short", "overfits"])
def test_the_pooled_network_is_as_good_as_one_that_scikit_learn_stops_early(save, noise_columns, rounds):
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(900, 2 + noise_columns))).add_prefix("x")
    score = table.x0 if noise_columns else 3 * table.x0 * table.x1
    table = table.assign(y=(score + random.logistic(size=900) > 0).astype(int), site=np.arange(900) % 3)
    app = Tabular(label="y", hidden=(64,), test_fraction=0.4, columns={name: {} for name in table.columns[:-2]})
    job = job_on(save(table), rounds=rounds).model_copy(update={"app": app})
    (x, y), (test_x, test_y) = sides(job)
    scaled = StandardScaler().fit(x).transform
    peer = MLPClassifier((64,), early_stopping=True, learning_rate_init=0.01, random_state=0).fit(scaled(x), y)
    scores = simulate(job, baselines=True).summary["baselines"]
    assert scores["pooled"]["loss"] < log_loss(test_y, peer.predict_proba(scaled(test_x))) + 0.03
    assert scores["pooled"]["loss"] < scores["federated"]["loss"] - 0.03
