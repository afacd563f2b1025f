"""Today's code on the files that each release wrote."""

import json
import re
import tomllib
from importlib.metadata import version
from pathlib import Path

import pytest
from safetensors.torch import load_file

from fedcore import Job
from fedcore.api import jobfile
from fedcore.network.server.home import ServerHome
from tests.release import make_fixtures, study
from tests.support.commands import fedcore
from tests.support.deployment import Federation


def history(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def weights(run):
    return [
        value for _, each in sorted(load_file(run / "model.safetensors").items()) for value in each.flatten().tolist()
    ]


def holds(now, then):
    """Whether all of `then` is in `now`, which may have gained keys."""
    if isinstance(then, dict):
        return all(key in now and holds(now[key], value) for key, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(holds, now, then))
    return now == (pytest.approx(then) if isinstance(then, float) else then)


def test_this_release_has_fixtures():
    name, made = version("fedcore-fl"), [path.name for path in study.RELEASES]
    assert name in made or ("dev" in name and made), "Run: python -m tests.release.make_fixtures"


def test_no_private_key_or_path_of_a_machine_is_stored(release):
    for path in (path for path in release.rglob("*") if path.is_file()):
        content = path.read_bytes()
        assert b"PRIVATE KEY" not in content, path
        assert not re.search(rb"(?<![\w+/=])/(tmp|home|Users|var|dev|work|root)/", content), path


def test_a_finished_run_predicts_as_it_did(folder, expected):
    result = fedcore("predict", folder / "finished", folder / "a.csv")
    assert (result.status, len(result.err.splitlines())) == (0, 1) and 'that "sick" is 1 or yes' in result.err
    assert [float(line) for line in result.out.split()[1:]] == pytest.approx(expected["predictions"], rel=1e-5)


@pytest.mark.parametrize("run", ["finished", "interrupted-private", "deployed-interrupted"])
def test_a_run_is_reported_with_nothing_left_out(folder, run):
    result = fedcore("report", folder / run)
    assert result.status == 0 and "leaves out" not in result.err
    assert "<table" in (folder / run / "report.html").read_text(encoding="utf-8")


def test_a_finished_run_starts_another(folder):
    arguments = "--out", folder / "next", "--set", "start=finished", "--set", "rounds=1", "--set", "train.lr=1e-9"
    result = fedcore("simulate", folder / "finished.toml", *arguments)
    assert result.status == 0 and "had another" not in result.err
    ours, theirs = (load_file(folder / run / "model.safetensors")["output.weight"] for run in ("next", "finished"))
    assert ours.flatten().tolist() == pytest.approx(theirs.flatten().tolist(), abs=1e-5)


def test_an_interrupted_run_resumes_to_the_model_of_an_uninterrupted_one(folder, expected):
    run = folder / "interrupted"
    whole = [value for _, each in sorted(expected["uninterrupted_model"].items()) for value in each]
    assert weights(run) != pytest.approx(whole, abs=1e-2)
    result = fedcore("simulate", run / "job.toml", "--out", run, "--resume")
    assert result.status == 0 and "Resuming after round 2 of 4" in result.err
    assert weights(run) == pytest.approx(whole, abs=1e-4)


def test_an_interrupted_private_and_compressed_run_resumes_on_the_same_budget(folder, expected):
    run = folder / "interrupted-private"
    before, start = history(run), weights(run)
    result = fedcore("simulate", run / "job.toml", "--out", run, "--resume")
    assert result.status == 0 and "Resuming after round 2 of 4" in result.err
    assert holds(history(run)[:2], before) and weights(run) != start
    assert [line["status"] for line in history(run)] == ["updated"] * 4
    assert [line["epsilon"] for line in history(run)] == pytest.approx(expected["uninterrupted_epsilons"])


def test_a_sweep_still_counts_what_it_spent(folder):
    arguments = "--out", folder / "sweep", "--set", "rounds=1", "--seeds", 1
    result = fedcore("sweep", folder / "interrupted-private.toml", *arguments)
    assert result.status == 0 and "over the 2 runs" in " ".join((result.out + result.err).split())


def test_a_ledger_gives_the_account_that_it_gave(folder, expected):
    statement = json.loads(fedcore("client", "ledger", folder / "a", "--json").out)
    assert holds(statement, expected["ledger"])
    assert statement["jobs"][0]["epsilon"] == pytest.approx(1.0, abs=0.01) and 1 < statement["epsilon_spent"] < 3


def test_a_client_can_use_the_model_that_it_was_sent(folder):
    [run] = (path.parent for path in folder.glob("a/runs/*/summary.json"))
    assert len(fedcore("predict", run, folder / "a.csv").out.split()) == 1 + 40
    assert fedcore("report", run).status == 0


def test_a_server_and_its_clients_finish_the_run_that_they_were_in(release, tmp_path):
    with Federation(folder := tmp_path.resolve()) as federation:
        study.unpack(release, folder, federation.address)
        federation.home, run = ServerHome(folder / "server"), folder / "deployed-interrupted"
        before = history(run)
        for name in study.CLIENTS:
            # So only the approval that it has stored can let the job in.
            federation.edit(name, "policy.toml", "auto_approve = true", "auto_approve = false")
        server = federation.serve(Job.load(run / "job.toml"), run.name, resume=True)
        for client in federation.attend(*study.CLIENTS, prompt=lambda _: False):
            client.result()
        assert server.result()["status"] == "completed"
    assert holds(history(run)[:1], before)
    assert [line["contributors"] for line in history(run)] == [list(study.CLIENTS)] * 3
    assert (run / "model.safetensors").read_bytes() in federation.models("a")
    statement = json.loads(fedcore("client", "ledger", folder / "a", "--json").out)
    assert [job["epsilon"] for job in statement["jobs"]] == pytest.approx([1.0, 2.0], abs=0.01)
    assert json.loads(fedcore("server", "status", folder / "server", "--json").out)["clients"].keys() == {"a", "b", "c"}


def stored_jobs(release):
    for line in (release / "jobs.jsonl").read_text().splitlines():
        stored = json.loads(line)
        yield stored, Job.model_validate(tomllib.loads(stored["text"]), context={"folder": Path()})


def test_a_stored_job_is_written_again_with_no_key_that_its_release_would_refuse(release):
    for stored, job in stored_jobs(release):
        cure = "A new key must be left out while it has its default. See `jobfile.dumps`."
        assert tomllib.loads(jobfile.dumps(job)) == tomllib.loads(stored["text"]), cure


def test_a_stored_job_builds_a_model_that_its_saved_tensors_would_fit(release):
    for stored, job in stored_jobs(release):
        assert make_fixtures.outline(job) == stored["tensors"]
