"""Every output names the event, and a job written by hand never has it guessed."""

import html
import io
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fedcore import Job
from fedcore.api import InputError
from tests.support.commands import fedcore
from tests.support.deployment import Federation

JOB = 'rounds = 3\n[simulation]\ndata = "table.csv"\n[app]\nname = "tabular"\n{app}\n[app.columns]\nage = {{}}\n'


@pytest.fixture
def study(tmp_path, monkeypatch):
    """Writes a job, and a table in which the old have the event, and have it sooner."""
    monkeypatch.chdir(tmp_path)

    def write(label, other, event, survival=False):
        age = np.random.default_rng(0).integers(30, 90, 200)
        frame = pd.DataFrame({"age": age, "days": 1000 - 10 * age, label: np.where(age > 45, event, other)})
        frame.to_csv("table.csv", index=False)
        app = f'label = "{label}"' + '\nobjective = "survival"\ntime = "days"' * survival
        Path("job.toml").write_text(JOB.format(app=app))
        return frame

    return write


def risk_rises_with_age(frame):
    assert fedcore("simulate", "job.toml", "--out", "run").status == 0
    return pd.read_csv(io.StringIO(fedcore("predict", "run", "table.csv").out)).prediction.corr(frame.age) > 0.9


def test_a_regression_says_where_its_label_is_clamped(study):
    study("status", 0, 1)
    job = JOB.format(app='label = "days"\nobjective = "regression"')
    for line, ending in [("", '"days".'), ("days = { max = 650 }", '"days", where a value above 650 counts as 650.')]:
        Path("job.toml").write_text(job + line)
        assert f"The model predicts the value of {ending}" in " ".join(fedcore("check", "job.toml").out.split())


@pytest.mark.parametrize("survival", [False, True])
def test_every_output_names_the_event(study, survival):
    study("status", "0:LIVING", "1:DECEASED")
    assert fedcore("new", "s", "--from", "table.csv", "--label", "status", *["--time", "days"] * survival).status == 0
    outputs = [
        fedcore("check", "s/job.toml").out,
        fedcore("simulate", "s/job.toml", "--out", "run", "--set", "rounds=1").out,
        html.unescape(Path("run/report.html").read_text(encoding="utf-8")),
        fedcore("predict", "run", "table.csv").err,
    ]
    lead = "event is" if survival else "probability"
    assert all(f'{lead} that "status" is "1:DECEASED"' in " ".join(output.split()) for output in outputs)


@pytest.mark.parametrize(("other", "event"), [("living", "deceased"), ("nein", "ja"), ("survived", "died")])
def test_classes_that_a_job_does_not_list_are_ordered_by_their_words(study, other, event):
    assert risk_rises_with_age(study("status", other, event))


@pytest.mark.parametrize(
    ("label", "other", "event", "survival"),
    [("status", 2, 1, False), ("status", "ward", "icu", False), ("CNSR", 1, 0, True), ("alive", 1, 0, True)],
)
def test_a_job_that_leaves_the_event_open_is_refused_and_its_advice_works(study, label, other, event, survival):
    frame = study(label, other, event, survival)
    refusal = fedcore("simulate", "job.toml", "--out", "run")
    assert refusal.status == 2 and "which value of" in refusal.err
    with Path("job.toml").open("a") as job:
        job.write(re.search(rf'(?m)^.*# if it is "{event}"', refusal.err)[0])
    assert risk_rises_with_age(frame)


def test_a_job_with_no_data_is_refused_too(study, tmp_path):
    study("CNSR", 1, 0, survival=True)
    Path("job.toml").write_text(Path("job.toml").read_text().replace('data = "table.csv"', ""))
    assert "which value of" in fedcore("check", "job.toml").err
    with Federation(tmp_path) as federation, pytest.raises(InputError, match="which value of"):
        federation.serve(Job.load("job.toml"), "run").result()


@pytest.mark.parametrize(
    ("label", "other", "event", "survival"),
    [("status", "living", "deceased", False), ("status", "ward", "icu", False), ("CNSR", 1, 0, True)],
)
def test_a_run_of_the_first_release_resumes_with_the_event_that_it_guessed(
    study, monkeypatch, label, other, event, survival
):
    study(label, other, event, survival)
    with monkeypatch.context() as patch:
        patch.setattr("fedcore.simulation.run.split_version", lambda _: 1)
        assert fedcore("simulate", "job.toml", "--out", "run", "--set", "rounds=1").status == 0
    for job, rounds in (("job.toml", 2), ("run/job.toml", 3)):
        result = fedcore("simulate", job, "--out", "run", "--resume", "--set", f"rounds={rounds}")
        assert result.status == 0 and f"Resuming after round {rounds - 1}" in result.err
        assert re.search(rf'"{label}" is "?{other}\b', result.out)
