"""Rare patients are planted in a table, and must show in nothing that a run shares."""

import json
import re

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

from fedcore import Job, simulate
from fedcore.api import RunError
from fedcore.simulation.resuming import Checkpoint
from fedcore.storage.runs import RunFolder
from fedcore_clients.scores.suppression import cuts
from fedcore_clients.tabular import Tabular
from tests.support.commands import fedcore
from tests.support.table_one import MEAN, MEDIAN, by_row, figures, to_its_digits

COLUMNS = {
    "age": {"min": 20, "max": 100},
    "troponin": {"min": 0, "max": 5000},
    "dose": {},
    "ward": {"values": list("abc")},
    "grade": {"values": [1, 2, 3, 4]},
}
OUTCOMES = {
    "binary": {"label": "died"},
    "multiclass": {"label": "home", "columns": COLUMNS | {"home": {"values": list("xyz")}}},
    "regression": {"label": "days"},
    "survival": {"label": "died", "time": "days"},
}


def ward(visits=1, seed=0, patients=240):
    """Only the first patient has a troponin, and nobody has a dose or grade 4."""
    random = np.random.default_rng(seed)
    age = random.integers(30, 90, patients)
    table = {
        "id": np.arange(patients),
        "age": age,
        "troponin": [9.5] + [np.nan] * (patients - 1),
        "dose": 0.0,
        "ward": random.choice(list("abc"), patients),
        "grade": random.choice([1, 2, 3], patients, p=[0.2, 0.6, 0.2]),
        "died": (random.random(patients) < age / 130).astype(int),
        "home": random.choice(list("xyz"), patients),
        "days": random.exponential(3000 / age).round(1),
    }
    return pd.DataFrame(table).loc[np.arange(patients).repeat(visits)].reset_index(drop=True)


@pytest.fixture
def run(save, tmp_path_factory):
    def run(table, objective="binary", test_fraction=0.25, **options):
        given = {"columns": COLUMNS, "patient": "id", "test_fraction": test_fraction} | OUTCOMES[objective]
        job = Job(
            app=Tabular(objective=objective, **given),
            aggregation={"method": "mean"},
            simulation={"data": save(table), "clients": 3} | options.pop("simulation", {}),
            **({} if "task" in options else {"rounds": 2}) | options,
        )
        simulate(job, out=(out := tmp_path_factory.mktemp("run")))
        return out

    return run


def tables(out):
    return {each["title"].split(",")[0]: each for each in json.loads((out / "exhibits.json").read_text())["exhibits"]}


@pytest.mark.parametrize(("seed", "objective"), list(enumerate(OUTCOMES)))
@pytest.mark.parametrize("visits", [1, 6])
def test_a_run_is_the_same_whatever_values_a_few_patients_have_to_themselves(run, seed, objective, visits):
    plain, random = ward(visits, seed), np.random.default_rng(seed)
    planted = plain.copy()
    for column, draw in (("troponin", lambda: random.uniform(1, 4000)), ("dose", random.random), ("grade", lambda: 4)):
        for patient in random.choice(plain.id[plain.grade == 2].unique(), random.integers(1, 4), replace=False):
            planted.loc[planted.id == patient, column] = draw()
    one, other = run(plain, objective), run(planted, objective)
    for name in ("model.safetensors", "exhibits.json", "metrics.jsonl", "summary.json"):
        assert (one / name).read_bytes() == (other / name).read_bytes(), name


def test_what_enough_patients_have_is_learnt_and_min_cell_0_learns_all(run):
    for patients, min_cell, is_learnt in ((4, 5, False), (5, 5, True), (2, 0, True)):
        table = ward(visits=2)
        rare = table.id < patients
        table.loc[rare, ["troponin", "dose", "grade"]] = np.column_stack(
            [table.id * 7.5, table.id * 0 + 1, table.id * 0 + 4]
        )[rare]
        weights = load_file(run(table, test_fraction=0, stats={"min_cell": min_cell}) / "model.safetensors")
        # Troponin, dose, grade 4, and troponin's missing flag.
        assert (weights["output.weight"][0, [1, 2, 9, 11]] != 0).tolist() == [is_learnt] * 4


@pytest.mark.parametrize("missing", [1, 2, 4])
def test_no_centre_shows_that_it_was_divided_by_a_few_rows_less(run, missing):
    table = ward(patients=101)
    table.loc[: missing - 1, ["age", "ward"]] = np.nan
    state = load_file(run(table, test_fraction=0) / "model.safetensors")
    centres = state["encoder.centre"].double()
    assert centres[0] == pytest.approx(table.age.mean(), abs=table.age.std() / 10)
    assert centres[0] * 16 % 1 == 0 and not centres[10:].any() and not state["encoder.gain"][10:].any()
    assert (centres[3:6] * 101).tolist() == pytest.approx((centres[3:6] * 101).round().tolist(), abs=1e-4)


@pytest.mark.parametrize("events", [5, 12, 30, 120])
def test_each_interval_of_a_survival_model_has_enough_events_and_none_shows_the_last(run, events):
    table, ends = ward().assign(died=lambda table: (table.id < events).astype(int)), []
    for latest in (2e3, 9e5):
        table.loc[0, "days"] = latest
        ends.append(load_file(run(table, "survival", test_fraction=0) / "model.safetensors")["head.ends"])
    assert torch.equal(*ends)
    counts = np.bincount(np.searchsorted(ends[0][:-1], table.days[table.died == 1].astype("float32")))
    assert counts[counts > 0].min() >= 5 and np.count_nonzero(counts) >= min(events // 10, 8)


@pytest.mark.parametrize(
    ("objective", "column", "usual", "rare", "said"),
    [
        ("binary", "died", 0, 1, 'have died = "1"'),
        ("survival", "died", 0, 1, "had the event"),
        ("regression", "days", 3, 41.5, "differ from the rest in days"),
        ("multiclass", "home", None, "z", 'have home = "z"'),
    ],
)
def test_no_model_is_trained_on_an_outcome_that_few_patients_have(run, objective, column, usual, rare, said):
    table = ward(visits=6)
    table[column] = np.where(table.id < 2, rare, table.home.replace("z", "x") if usual is None else usual)
    with pytest.raises(RunError, match=f"fewer than 5 of the patients in training {said}"):
        run(table, objective, test_fraction=0)
    assert (run(table, objective, test_fraction=0, stats={"min_cell": 0}) / "model.safetensors").exists()


def test_the_visits_of_one_patient_are_a_small_cell_of_table_one(run):
    table = ward(visits=8)
    table.loc[table.id == 0, ["age", "troponin", "dose", "grade"]] = [99, 812.5, 0.37, 4]
    shown = tables(out := run(table, task="stats"))
    cells = {row: first for row, (first, *_) in by_row(shown["Table 1"]["rows"]).items()}
    assert cells["grade", "4"] == "*" and figures(cells["ward", "a"])[0] == (table.ward == "a").sum()
    assert to_its_digits(cells["age", MEAN])[0] == table.age.mean()
    assert figures(cells["age", MEDIAN]) == np.quantile(table.age, [0.5, 0.25, 0.75]).tolist()
    assert cells["troponin", MEAN] == cells["troponin", MEDIAN] == cells["dose", MEAN] == "*"
    assert all(8 not in row[2::2] for row in shown["Histograms"]["rows"])
    assert "812" not in (out / "exhibits.json").read_text() + (out / "table1.csv").read_text("utf-8")


def test_scores_and_tables_count_the_patients_scored_and_not_their_rows(run, save, tmp_path):
    trained = run(ward())
    for survivors, deaths, scores in ((2, 2, []), (40, 4, ["loss"]), (40, 20, ["auroc", "auprc", "accuracy", "loss"])):
        table = ward(visits=10, patients=survivors + deaths).assign(troponin=1.0)
        table["died"] = (table.id >= survivors).astype(int)
        job = save(
            f'[aggregation]\nmethod = "mean"\n[simulation]\ndata = "{save(table).name}"\nclients = 3', "job.toml"
        )
        out = tmp_path / f"scored-{deaths}"
        assert fedcore("evaluate", trained, job, "--out", out).status == 0
        assert list(json.loads((out / "summary.json").read_text())["metrics"]) == scores
        assert len(json.loads((out / "summary.json").read_text())["withheld"]) == (deaths < 5)
        shown = tables(out)
        assert ("ROC curve" in shown, "Performance" in shown) == (deaths >= 5, bool(scores))
        if deaths == 4:
            assert [row[1:] for row in shown["Confusion table"]["rows"]] == [["*", "*"]] * 2


def test_no_step_of_a_curve_is_a_few_patients(run):
    out = run(ward(visits=3, patients=400), test_fraction=0.5)
    shown = tables(out)
    sizes = [sum(row[1:]) / 3 for row in shown["Confusion table"]["rows"]]
    steps = np.concatenate([np.diff(shown["ROC curve"][axis]) * size for axis, size in zip("xy", sizes, strict=True)])
    assert len(steps) > 10 and steps[steps > 0].min() > 4.99


def test_patients_are_counted_when_clients_are_summed_together(run):
    table = ward(visits=6)
    table.loc[table.id == 1, ["dose", "grade"]] = [0.37, 4]
    out = run(table, simulation={"clients": 40})
    assert json.loads((out / "summary.json").read_text())["batching"]
    assert not load_file(out / "model.safetensors")["encoder.gain"][[1, 2, 9]].any()


def test_a_class_that_is_moved_to_missing_as_advised_is_left_out(save):
    table = ward().assign(home=lambda table: table.home.mask(table.id.isin([1, 2]), "w"))
    app = Tabular(
        label="home", objective="multiclass", columns=COLUMNS | {"home": {"values": list("xyz"), "missing": ["w"]}}
    )
    assert simulate(Job(app=app, rounds=1, aggregation={"method": "mean"}, simulation={"data": save(table)})).metrics


@pytest.mark.parametrize("options", [{"task": "stats"}, {}, {"evaluation": {"keep": "best"}}])
def test_a_finished_runs_checkpoint_is_private_and_holds_no_sums_and_the_run_still_resumes(run, options):
    out = run(ward(), **options)
    assert (out / "checkpoint").stat().st_mode & 0o777 == 0o600
    server = RunFolder(out).read_checkpoint(Checkpoint).server
    assert not (server.sums or server.progress.sums or server.kept().sums)
    before = [(out / name).read_bytes() for name in ("exhibits.json", "summary.json")]
    simulate(job := Job.load(out / "job.toml"), out=out, resume=True)
    assert [(out / name).read_bytes() for name in ("exhibits.json", "summary.json")] == before
    assert fedcore("report", out).status == 0 and len(tables(out)) > (1 if "task" in options else 3)
    if "task" not in options:
        longer = job.model_copy(update={"rounds": 5})
        resumed, whole = simulate(longer, out=out, resume=True), simulate(longer)
        assert (resumed.exhibits, resumed.summary["intervals"]) == (whole.exhibits, whole.summary["intervals"])


def test_a_mean_that_is_rounded_is_printed_with_no_more_digits(run, tmp_path):
    table = ward().assign(age=lambda table: table.age.mask(table.id < 2))
    out = run(table, task="stats")
    printed = fedcore("stats", out / "job.toml").out + (out / "report.html").read_text(encoding="utf-8")
    assert re.findall(rf"[ >]({table.age.mean():.3g}[0-9.]*)", printed)[:1] == [f"{table.age.mean():.3g}"]
    assert f"{table.age.mean():.3g}0" not in printed and f">{table.age.mean():.3g} (" in printed


def test_cuts_keep_two_classes_apart_where_they_do_not_overlap():
    assert 7 in cuts([[1] * 7 + [0] * 12, [0] * 7 + [1] * 12], [5, 5])
