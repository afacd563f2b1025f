"""An algorithm's run from its first state to its results."""

import csv
import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from fedcore import simulate
from fedcore.api import Curve, InputError, Query, RunError, State, Table, Total
from fedcore.trusted.contract import Contract
from fedcore.trusted.work.rehearsal import works_on
from tests.support.algorithms import Halving, LeastSquares, counting, job_of, pooled, variant
from tests.support.commands import fedcore
from tests.support.toy import WIDTH, Toy, toy_rows

MEAN = pooled()[0].mean(0)


def centre(run):
    return run.model.state_dict()["centre"].numpy()


class Stopping(Halving):
    """It has nothing left to ask after `steps` rounds. The count stays on the server."""

    steps: int = 2

    def queries(self):
        return super().queries() | {"look": counting(optional=True)}

    def init(self, start):
        return State(super().init(start).model, {"done": {"steps": torch.tensor(0)}})

    def ask(self, state, query):
        return None if query == "step" and state.extra["done"]["steps"] >= self.steps else State(state.model)

    def offsets(self, given, inputs, targets):
        assert not given.extra
        return super().offsets(given, inputs, targets)

    def update(self, state, query, totals):
        if query == "look":
            return State(state.model, state.extra, {"rows": totals.rows})
        after = super().update(state, query, totals)
        return State(after.model, {"done": {"steps": state.extra["done"]["steps"] + 1}}, after.measures)

    def exhibits(self, state, totals):
        rows = [[name, each.rows] for name, each in sorted(totals.items())]
        return [Table(title="Sums", columns=["query", "rows"], rows=rows)]


def test_the_model_is_saved_and_the_measures_are_in_the_history(tmp_path):
    run = simulate(job_of(tmp_path, Halving(), simulation={"masks": True}), out=tmp_path / "run")
    np.testing.assert_allclose(load_file(tmp_path / "run/model.safetensors")["centre"], MEAN * 7 / 8)
    assert [line["measures"]["moved"] for line in run.history] == pytest.approx(np.linalg.norm(MEAN) / [2, 4, 8])


def test_a_finished_run_can_be_given_more_rounds(tmp_path):
    simulate(job_of(tmp_path, Halving(), rounds=2), out=tmp_path / "run")
    run = simulate(job_of(tmp_path, Halving(), rounds=5), out=tmp_path / "run", resume=True)
    np.testing.assert_allclose(centre(run), MEAN * 31 / 32)
    assert [line["round"] for line in run.history] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("masks", [True, False])
def test_a_run_ends_when_there_is_nothing_left_to_ask_and_more_rounds_change_nothing(tmp_path, masks):
    for rounds in (9, 12):
        job = job_of(tmp_path, Stopping(), rounds=rounds, simulation={"masks": masks})
        run = simulate(job, out=tmp_path / "run", resume=rounds > 9)
        np.testing.assert_allclose(centre(run), MEAN * 3 / 4)
        assert [run.summary[key] for key in ("status", "rounds", "skipped_rounds")] == ["completed", 2, 0]
        assert run.exhibits[0]["rows"] == [["look", 48], ["step", 48]]


def test_a_run_that_has_nothing_to_ask_from_the_start_keeps_its_first_model(tmp_path):
    assert simulate(job_of(tmp_path, Stopping(steps=0)), out=tmp_path / "run").summary["rounds"] == 0
    assert load_file(tmp_path / "run/model.safetensors")["centre"].tolist() == [0] * WIDTH


def test_a_rounds_line_counts_the_clients_of_its_step_and_not_of_a_sample(tmp_path):
    [first, _] = simulate(job_of(tmp_path, Stopping(), [10] * 5, rounds=2, cohort={"size": 3})).history
    assert (first["clients"], first["measures"]["rows"]) == (5, 30)


def test_a_run_that_too_few_answer_stops_and_can_be_resumed(tmp_path):
    failing = job_of(tmp_path, Halving(), cohort={"retries": 0}, simulation={"dropout": 0.9})
    with pytest.raises(RunError, match="and resume"):
        simulate(failing, out=tmp_path / "run")
    run = simulate(job_of(tmp_path, Halving()), out=tmp_path / "run", resume=True)
    np.testing.assert_allclose(centre(run), MEAN * 7 / 8)


def test_init_is_given_the_model_that_start_names(tmp_path):
    simulate(job_of(tmp_path, Halving(), rounds=1), out=tmp_path / "run")
    for start in (tmp_path / "run", tmp_path / "run/model.safetensors"):
        np.testing.assert_allclose(centre(simulate(job_of(tmp_path, Halving(), start=start))), MEAN * 15 / 16)
    save_file({"centre": torch.full([WIDTH], torch.nan)}, tmp_path / "nan")
    with pytest.raises(InputError, match=r'start: "centre" in .* holds NaN'):
        simulate(job_of(tmp_path, Halving(), start=tmp_path / "nan"))


def test_the_seed_fixes_what_init_draws(tmp_path):
    drawing = variant(Halving, init=lambda self, start: State({"centre": torch.randn(WIDTH)}))
    one, same, other = (centre(simulate(job_of(tmp_path, drawing, rounds=1, seed=seed))) for seed in (1, 1, 2))
    assert (one == same).all() and (one != other).all()


class Growing(Halving):
    """Round r adds the sum of the targets' r-th powers to a list, and renames the list."""

    def queries(self):
        return {"step": Query(self.powers, {"power": Total()})}

    def init(self, start):
        return State({"of0": torch.zeros(0, dtype=torch.float64)})

    def ask(self, state, query):
        [sums] = state.model.values()
        return State(state.model, {"next": {"power": torch.tensor(len(sums) + 1)}})

    def powers(self, given, inputs, targets):
        return {"power": targets.double() ** given.extra["next"]["power"]}

    def update(self, state, query, totals):
        [sums] = state.model.values()
        return State({f"of{len(sums) + 1}": torch.cat([sums, totals.sums["power"]])})


def test_a_models_names_and_shapes_may_change_across_a_resume(tmp_path):
    for rounds in (2, 3):
        job = job_of(tmp_path, Growing(), rounds=rounds, simulation={"masks": True})
        simulate(job, out=tmp_path / "run", resume=rounds > 2)
    [(name, sums)] = load_file(tmp_path / "run/model.safetensors").items()
    assert (name, sums.tolist()) == ("of3", pytest.approx([(pooled()[1] ** power).sum() for power in (1, 2, 3)]))


@pytest.mark.parametrize("options", [{}, {"privacy": {}}])
def test_an_algorithm_needs_no_model_until_a_first_query_has_made_one(tmp_path, options):
    def update(self, state, query, totals):
        return Halving.update(self, state if state.model else Halving.init(self, {}), query, totals)

    def queries(self):
        sums = {"offset": Total(lambda inputs, _: inputs, size=WIDTH, bound=5.0)}
        return Halving.queries(self) | {"start": Query(None, sums, first=True)}

    algorithm = variant(Halving, init=lambda self, start: State({}), queries=queries, update=update)
    run = simulate(job_of(tmp_path, algorithm, **options))
    assert options or np.allclose(centre(run), MEAN * 15 / 16)
    assert [line["status"] for line in run.history] == ["updated"] * 3


class Unlabelled(Toy):
    def unlabelled(self, path):
        inputs = load_file(path)["inputs"]
        return inputs, {"row": range(len(inputs))}, ()


class Reporting(LeastSquares):
    def summarize(self, totals):
        return {"rmse": max(float(totals.sums["mse"]) / totals.rows, 0) ** 0.5}

    def intervals(self, totals):
        return {"rmse": (0.0, 9.0)}

    def exhibits(self, state, totals):
        beta = state.model["beta"].tolist()
        table = Table(
            title="Slopes of the fit", columns=["slope", "rows"], rows=[[b, totals["fit"].rows] for b in beta]
        )
        curve = Curve(title="Slopes in a row", x_label="column", y_label="slope", x=range(WIDTH), y=beta)
        return [table, curve, "No intercept is shown."]


def rmse(beta, inputs, targets):
    return pytest.approx(np.sqrt(np.mean((inputs @ beta - targets) ** 2)))


def test_own_scores_and_exhibits_reach_the_summary_the_report_and_the_baselines(tmp_path):
    """The test rows are known by their targets, which a metric notes."""
    rows, out, tested = (40, 60, 50), tmp_path / "run", []

    def metrics(self, private):
        def note(columns, targets):
            tested.extend(targets.tolist())
            return targets

        return Reporting.metrics(self, private) | {"mean": Total(note)}

    job = job_of(tmp_path, variant(Reporting, metrics=metrics), rows, rounds=1)
    run, (inputs, targets) = simulate(job, out=out, baselines=True), pooled(rows)
    is_test = np.isin(targets, tested[-run.summary["test_rows"] :])
    owners = np.repeat(range(3), rows)

    def score(trained):
        return {"rmse": rmse(np.linalg.lstsq(inputs[trained], targets[trained])[0], inputs[is_test], targets[is_test])}

    baselines = run.summary["baselines"]
    assert [run.metrics, baselines["federated"], baselines["pooled"]] == [score(~is_test)] * 3
    assert baselines["alone_by_client"] == {f"c{n}": score(~is_test & (owners == n)) for n in range(3)}
    assert run.summary["intervals"] == {"rmse": pytest.approx([0, 9])}
    assert run.exhibits[0]["rows"][0][1] == (~is_test).sum()
    report = (out / "report.html").read_text()
    assert all(words in report for words in ("Slopes of the fit", "Slopes in a row", "No intercept is shown."))


def test_a_saved_run_predicts_and_is_evaluated_by_its_algorithms_own_hooks(tmp_path):
    out, other = tmp_path / "run", tmp_path / "other"
    simulate(job_of(tmp_path, Reporting(), rounds=1, app=Unlabelled(test_fraction=0)), out=out)
    beta, rows = np.linalg.lstsq(*pooled())[0], toy_rows(30, 7)
    save_file(rows, other)
    inputs, targets = (rows[key].double().numpy() for key in ("inputs", "targets"))

    lines = list(csv.DictReader(fedcore("predict", out, other).out.splitlines()))
    assert list(lines[0]) == ["row", "prediction", "is_high"]
    np.testing.assert_allclose([float(line["prediction"]) for line in lines], inputs @ beta)

    shown = next(line for line in fedcore("evaluate", out, "--data", other).out.splitlines() if "rmse" in line.lower())
    assert f"{rmse(beta, inputs, targets).expected:.3f}" in shown
    assert fedcore("evaluate", out, "--out", tmp_path / "scores").status == 0
    assert json.loads((tmp_path / "scores/summary.json").read_text())["metrics"] == {"rmse": rmse(beta, *pooled())}


def test_a_client_that_rehearses_an_evaluation_does_not_score_an_empty_model(tmp_path):
    assert works_on(Contract.of(job_of(tmp_path, LeastSquares(), task="evaluate")), {}) == []


def test_by_default_a_score_is_a_mean_and_one_that_noise_drowns_is_left_out(tmp_path):
    ones = {"metrics": lambda self, private: {"one": Total(lambda _, targets: targets * 0 + 1, bound=1.0)}}
    assert simulate(job_of(tmp_path, variant(LeastSquares, **ones), [60] * 3, rounds=1)).metrics == {"one": 1}
    strict = variant(LeastSquares, **ones, noise_limits=lambda self, totals: {"one": 1e-6})
    run = simulate(job_of(tmp_path, strict, rounds=1, privacy={}))
    assert (run.metrics, run.summary["lost_in_noise"]) == ({}, ["one"])


def test_a_lone_sentence_from_exhibits_is_not_taken_for_its_letters(tmp_path):
    algorithm = variant(Halving, exhibits=lambda *_: "Nothing is shown.")
    assert simulate(job_of(tmp_path, algorithm)).summary["withheld"] == ["Nothing is shown."]


def test_baselines_are_refused_for_an_algorithm_without_scores(tmp_path):
    with pytest.raises(InputError, match="--baselines: Halving has no metrics"):
        simulate(job_of(tmp_path, Halving()), baselines=True)


def test_an_algorithm_has_a_job_only_once_it_is_bound(tmp_path):
    job = job_of(tmp_path, algorithm := Halving())
    assert algorithm.bind(job).job is job
    with pytest.raises(InputError, match=r"Call its `bind\(job\)`"):
        _ = algorithm.job
