import csv
import io
import json
import sys

import pytest
import torch

from fedcore.cli import console
from fedcore.storage.runs import RunFolder
from fedcore_clients.tabular import Tabular
from tests.support.commands import fedcore, files_under

SIMULATE = ("simulate", "job.toml", "--out", "run")


def assert_refused(folder, arguments, message):
    before = files_under(folder)
    result = fedcore(*arguments)
    assert (result.status, result.out) == (2, "")
    assert message in result.err
    # A cause and a cure. Lines for the user to copy may follow, indented.
    assert len([line for line in result.err.splitlines() if not line.startswith("  ")]) <= 2
    assert "Traceback" not in result.err
    assert files_under(folder) == before


def test_progress_goes_to_stderr_and_the_closing_table_to_stdout(project):
    result = fedcore(*SIMULATE, "--baselines", "--set", "rounds=1")
    summary = json.loads((project / "run/summary.json").read_text())
    assert result.status == 0
    assert "Round 1/1" in result.err and "Round" not in result.out
    for text in (
        "4 clients, 1 round\n",
        f"{summary['metrics']['auroc']:.3f}",
        "pooled",
        "alone",
        "NO differential privacy",
    ):
        assert text in result.out


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("train.lrr=1", 'Did you mean "lr"?'),
        ("lr=1", 'Did you mean "train.lr"?'),
        ("rounds", "this is not KEY=VALUE"),
        ("rounds.x=1", "is a value, not a table"),
        ("privacy.epsilon=0", "privacy.epsilon: 0 will not do"),
        ("cohort.size=2", "a secure sum needs 3"),
        ("cohort.size=9", "more than the 4 clients"),
        ("cohort.min_size=5", "4 clients are too few"),
        ("app.label=dead", '"dead"'),
        ("simulation.split_by=ward", '"ward"'),
        ("simulation.clients=900", "cannot fill 900 clients"),
        ("simulation.data=absent.csv", "absent.csv"),
    ],
)
def test_a_bad_setting_gets_one_message_and_status_2(project, setting, message):
    assert_refused(project, [*SIMULATE, "--set", setting], message)


def test_a_cell_that_is_no_number_is_named_by_line_and_column(project):
    with (project / "patients.csv").open("a") as file:
        file.write("s1,7O,F,1\n")
    assert_refused(project, SIMULATE, 'line 202, column "age": "7O" is not a number')


@pytest.mark.parametrize(
    ("job", "out", "message"),
    [
        ("absent.toml", "run", "cannot read this file"),
        ("patients.csv", "run", "not valid TOML"),
        ("job.toml", ".", "is not empty"),
        ("job.toml", "new.csv", "a file, not a folder"),
        ("job.toml", "new.csv/run", "cannot write here"),
    ],
)
def test_a_wrong_path_is_refused(project, job, out, message):
    assert_refused(project, ["simulate", job, "--out", out], message)


def test_a_finished_run_is_not_overwritten(project):
    fedcore(*SIMULATE)
    assert_refused(project, SIMULATE, "already holds a run")


def test_a_folder_in_use_is_refused(project):
    with RunFolder(project / "run").claim(resume=False):
        assert_refused(project, [*SIMULATE, "--resume"], "in use by another run")


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("checkpoint", lambda path: path.write_bytes(path.read_bytes()[:-9]), "cut off or damaged"),
        ("checkpoint", lambda path: path.unlink(), "no checkpoint to resume from"),
        ("metrics.jsonl", lambda path: path.write_text("[]\n"), "line 1: this line is damaged"),
    ],
)
def test_a_damaged_run_is_not_resumed(project, name, spoil, message):
    fedcore(*SIMULATE)
    spoil(project / "run" / name)
    assert_refused(project, [*SIMULATE, "--resume"], message)


def test_a_run_in_which_every_client_fails_exits_1_and_says_so_in_its_summary(project):
    result = fedcore(*SIMULATE, "--set", "simulation.dropout=1")
    assert (result.status, result.out) == (1, "")
    assert json.loads((project / "run/summary.json").read_text())["status"] == "failed"
    assert fedcore(*SIMULATE, "--resume").status == 0


def test_a_runs_own_job_file_resumes_it(project):
    fedcore(*SIMULATE)
    result = fedcore("simulate", "run/job.toml", "--out", "run", "--resume", "--set", "rounds=4")
    assert (result.status, result.err.splitlines()[0]) == (0, "Resuming after round 3 of 4.")


def test_predict_keeps_row_order_and_needs_only_the_run_folder(project):
    fedcore(*SIMULATE)
    (project / "patients.csv").unlink()
    (project / "run").rename("moved")
    result = fedcore("predict", "moved", "new.csv")
    oldest, young, old = (float(row["prediction"]) for row in csv.DictReader(io.StringIO(result.out)))
    assert 0 < young < 0.5 < old < oldest < 1
    assert (result.status, len(result.err.splitlines())) == (0, 1) and 'that "ill" is 1 or yes' in result.err


def test_predict_warns_of_a_run_that_has_not_finished(project):
    fedcore(*SIMULATE)
    fedcore(*SIMULATE, "--resume", "--set", "rounds=9", "--set", "simulation.dropout=1")
    assert "has not finished" in fedcore("predict", "run", "new.csv").err


def test_predict_refuses_what_it_cannot_score(project):
    fedcore(*SIMULATE)
    (project / "short.csv").write_text("sex,height\nF,170\n")
    assert_refused(project, ["predict", "run", "short.csv"], '"age"')
    assert_refused(project, ["predict", "absent", "new.csv"], "not a run folder")


def test_an_apps_predictions_print_as_numbers_and_never_as_formulas(project, monkeypatch):
    fedcore(*SIMULATE)
    columns = {"prediction": torch.tensor([0.5, -2.0]), "class": ["=1+1", "-3"]}
    monkeypatch.setattr(Tabular, "predict", lambda *_: (columns, ()))
    assert fedcore("predict", "run", "new.csv").out == "prediction,class\n0.5,'=1+1\n-2.0,-3\n"
    columns["class"] = []
    assert_refused(project, ["predict", "run", "new.csv"], "columns of one length")


def test_output_sent_to_a_file_is_utf_8_whatever_the_locale(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(raw := io.BytesIO(), encoding="cp1252"))
    monkeypatch.setattr(console.logging, "getLogger", lambda _=None: console.logging.Logger("unused"))
    console.log_to_console()
    console.out.print("ε = 1")
    assert raw.getvalue().decode().strip() == "ε = 1"
