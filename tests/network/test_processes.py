"""Real processes, on real sockets."""

import json
import subprocess
import sys

import pytest

from fedcore import Job, simulate
from tests.docs.test_examples import DATA, ROOT, prepare
from tests.support.deployment import PATIENCE, until


def deploy_and_simulate(federation, path):
    job = Job.load(path)
    with federation.listening():
        for name, table in job.simulation.files.items():
            federation.join(name, data=table)
    processes = [federation.spawn("server", "run", "server", path, "--out", "run")]
    for number, name in enumerate(job.simulation.files):
        processes.append(federation.spawn("client", "run", name, "--once", installed=number == 0))
    simulated = simulate(job, out=federation.folder / "simulated")
    for process in reversed(processes):
        assert process.result() == 0, process.output
        assert "Traceback" not in process.output
    model = (federation.folder / "simulated/model.safetensors").read_bytes()
    assert (federation.folder / "run/model.safetensors").read_bytes() == model
    assert [federation.models(name) for name in job.simulation.files] == [[model]] * 4
    assert json.loads((federation.folder / "run/summary.json").read_text())["metrics"] == simulated.summary["metrics"]
    assert "What left each client" in (federation.folder / "run/report.html").read_text(encoding="utf-8")


def test_heart_on_four_clients_gives_the_simulations_very_bytes(federation):
    deploy_and_simulate(federation, prepare("heart", DATA / "heart", federation.folder) / "job.toml")


@pytest.mark.skipif((DATA / "heart").exists(), reason="It stands in for the test on the heart data.")
def test_made_up_tables_on_four_clients_give_the_simulations_very_bytes(federation):
    for name in "abcd":
        federation.table(name)
    deploy_and_simulate(federation, federation.job_file(rounds=3, strategy={"name": "fedadam"}))


def test_sigterm_stops_the_server_cleanly_and_the_run_resumes(federation):
    federation.enrol("a", "b", "c")
    path = federation.job_file(rounds=1000)
    server = federation.spawn("server", "run", "server", path, "--out", "run")
    federation.attend("a", "b", "c")
    until(lambda: federation.status().round >= 1 or server.poll() is not None)
    server.terminate()
    assert (server.result(), "Traceback" in server.output) == (130, False)
    assert server.output.endswith("--resume to carry on.\n")
    summary = json.loads((federation.folder / "run/summary.json").read_text())
    assert (summary["status"], federation.status().phase) == ("interrupted", "interrupted")
    federation.serve(Job.load(path), resume=True)
    until(lambda: federation.status().round > summary["rounds"])
    assert {(line["status"], line["clients"]) for line in federation.history()} == {("updated", 3)}


@pytest.mark.skipif(sys.platform == "win32", reason="It needs SIGKILL.")
def test_runs_survive_kills_with_no_update_counted_twice_and_nothing_released_off_the_ledger():
    command = [sys.executable, ROOT / "benchmarks/kills.py", "--kills", "2", "--rounds", "2", "--grace", "2"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=3 * PATIENCE, check=False)
    assert (result.returncode, "2 kills, 0 failures" in result.stdout) == (0, True), result.stdout + result.stderr
