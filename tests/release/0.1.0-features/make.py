"""Made this folder, with the code of release 0.1.0. Today's cannot run it, and the files must never be made again.

In a checkout of 8a2c582 that is installed: PYTHONPATH=. python PATH/make.py NEW_FOLDER

Each run is stored as a crash would have left it. NAME.json has what 0.1.0 then made of it, when it was resumed.
"""

import json
import shutil
import sys
import tempfile
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from unittest import mock

import tomli_w
from fedcore.engine.attempts import Attempts
from safetensors.torch import load_file

from fedcore import Job
from fedcore.network import certificates
from fedcore.network.server.driver import Driver
from fedcore.network.server.home import ServerHome
from fedcore.simulation.resuming import Checkpoint
from fedcore.storage import states
from fedcore.storage.runs import RunFolder
from tests.release import study
from tests.support.commands import fedcore
from tests.support.deployment import APP, Federation, write_table

# A regression has the smallest sums, and with whole batches a run does not depend on torch's random numbers.
_AGE = APP | {"label": "age", "objective": "regression", "columns": APP["columns"] | {"sick": {"values": [0, 1]}}}
_PLAIN = {"rounds": 4, "app": _AGE, "train": {"batch_size": 1000, "epochs": 2}}
_THREE = {"data": "table.csv", "clients": 3}
_FORTY = {"cohort": {"size": 20}, "simulation": {"data": "table.csv", "clients": 40, "masks": False}}

# These stop after round 2.
_BETWEEN_ROUNDS = {
    "server-optimiser": {"strategy": {"name": "fedadam"}},
    "scaffold-on-disk": {
        "strategy": {"name": "scaffold"},
        "cohort": {"size": 3},
        "simulation": _THREE | {"clients": 4},
    },
    "personal-without-masks": {
        "app": _AGE | {"hidden": [2]},
        "personal": {"layers": ["output"]},
        "simulation": _THREE | {"masks": False},
    },
    "low-rank-and-bits": {"app": _AGE | {"hidden": [8]}, "compression": {"rank": 1, "bits": 4}},
    "best-and-patience": {
        "train": _PLAIN["train"] | {"lr": 8.0},
        "evaluation": {"keep": "best", "patience": 2},
    },
    "adaptive-clip": {"privacy": {"unit": "client", "noise": "central", "epsilon": 1000.0, "clip": 0.01}},
    "fedsgd": {"privacy": {"noise": "distributed", "epsilon": 1000.0}, "train": {"momentum": 0.9, "lr": 0.1}},
}
# These stop between the two groups of a sum, where only a deployed server saves. It saves this very state.
_BETWEEN_GROUPS = {
    "statistics": _FORTY | {"rounds": 1},
    "evaluation": _FORTY | {"rounds": 1},
    "description": _FORTY | {"task": "stats"},
}
# These stop before the server sends a request: its round, sum and kind.
_SCAFFOLD = _PLAIN | {"rounds": 2, "strategy": {"name": "scaffold"}}
_RESENT = {"rounds": 3, "app": _AGE, "privacy": {"epsilon": 2.0, "max_rounds": 2}, "compression": {"bits": 8}}
_DEPLOYED = {
    "after-the-scale": (_RESENT, (2, "update", "Seal")),
    "while-unmasking": (_SCAFFOLD, (1, "update", "Unmask")),
    "while-evaluating": (_SCAFFOLD, (2, "evaluation", "Seal")),
}


def simulated(folder, name, options, stopping):
    job, run = folder / f"{name}.toml", folder / name
    job.write_text(tomli_w.dumps(_PLAIN | {"simulation": _THREE} | options))
    arguments = "stats" if "task" in options else "simulate", job, "--out", folder / "run"
    with stopping(folder / "run", run), mock.patch.object(states, "HELD_BYTES", 1 if "on-disk" in name else 2**27):
        assert fedcore(*arguments).status == 0
    shutil.rmtree(folder / "run")
    shutil.copytree(run, folder / "run")
    assert fedcore(*arguments, "--resume").status == 0
    write_outcome(folder / "run", folder / f"{name}.json")
    shutil.rmtree(folder / "run")
    for unread in (".lock", "job.toml", "summary.json"):
        (run / unread).unlink()


def after_round_two(run, copy):
    write = RunFolder.write_checkpoint

    def write_and_copy(folder, saved):
        write(folder, saved)
        if saved.server.record.round == 3:
            shutil.copytree(run, copy)

    return mock.patch.object(RunFolder, "write_checkpoint", write_and_copy)


def after_first_group(query):
    def stopping(run, copy):
        invite = Attempts._invite

        def copy_and_invite(server, task, invited):
            if task == query and server.state.surveyed:
                folder = RunFolder(shutil.copytree(run, copy))
                folder.write_checkpoint(replace(folder.read_checkpoint(Checkpoint), server=server.state))
            return invite(server, task, invited)

        return mock.patch.object(Attempts, "_invite", copy_and_invite)

    return stopping


def deployed(folder, name, options, place):
    live, stored, send = folder / "live", folder / name, Driver._send

    def copy_and_send(driver, requests):
        places = {(each.tag.round, each.tag.sum, type(each).__name__) for each in requests.values()}
        if place in places and not stored.exists():
            shutil.copytree(live, stored)
        send(driver, requests)

    live.mkdir()
    with mock.patch.object(certificates, "new_key", lambda: study.tls_key("server")):
        federation = Federation(live)
    with federation, mock.patch.object(Driver, "_send", copy_and_send):
        for client in study.CLIENTS:
            write_table(live / f"{client}.csv", rows=40)
            (live / client).mkdir()
            (live / client / "tls.key.new").write_bytes(certificates.pem(study.tls_key(client)))
            (live / client / "identity.key").write_bytes(certificates.pem(study.identity(client)))
        federation.enrol(*study.CLIENTS, max_epsilon=options.get("privacy", {}).get("epsilon"))
        for member in (federation.serve(federation.job(**options)), *federation.attend(*study.CLIENTS)):
            member.result()
    shutil.rmtree(live)
    study.pack(stored.rename(live))
    live.rename(stored)

    live.mkdir()
    with Federation(live) as federation:
        study.unpack(stored, live, federation.address)
        federation.home = ServerHome(live / "server")
        server = federation.serve(Job.load(live / "job.toml"), resume=True)
        for member in (server, *federation.attend(*study.CLIENTS)):
            member.result()
    ledger = json.loads(fedcore("client", "ledger", live / "a", "--json").out)
    releases = [[each["round"], each["kind"]] for each in ledger["releases"]]
    write_outcome(live / "run", folder / f"{name}.json", spent=ledger["epsilon_spent"], releases=releases)
    shutil.rmtree(live)


def write_outcome(run, path, **more):
    model = load_file(run / "model.safetensors") if (run / "model.safetensors").exists() else {}
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    summary, exhibits = (json.loads((run / f"{name}.json").read_text()) for name in ("summary", "exhibits"))
    outcome = {
        "model": [float(f"{value:.7g}") for _, each in sorted(model.items()) for value in each.flatten().tolist()],
        "history": [{key: line[key] for key in ("round", "status", "contributors", "epsilon")} for line in lines],
        "clips": [line["clip"] for line in lines],
        "summary": {key: summary[key] for key in ("rounds", "kept_round", "stopped_early", "skipped_rounds")},
        "scores": {key: summary[key] for key in ("metrics", "intervals", "test_rows", "test_clients")},
        "tables": [each["rows"] for each in exhibits["exhibits"] if summary["task"] == "stats"],
    }
    path.write_text(json.dumps(outcome | more) + "\n")


def make(folder):
    write_table(folder / "table.csv", rows=400)
    for name, options in _BETWEEN_ROUNDS.items():
        simulated(folder, name, options, after_round_two)
    for query, options in _BETWEEN_GROUPS.items():
        simulated(folder, f"half-of-the-{query}", options, after_first_group(query))
    # The certificates must hold whenever, and by whatever clock, a test runs.
    with (
        mock.patch.object(certificates, "_CLOCK_SKEW", timedelta(days=3650)),
        mock.patch.object(certificates.Authority.for_client, "__defaults__", (certificates.AUTHORITY_LIFETIME,)),
    ):
        for name, (options, place) in _DEPLOYED.items():
            deployed(folder, name, options, place)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, mock.patch("fedcore.report.writing.write_report"):
        make(Path(scratch).resolve())
        shutil.copytree(scratch, sys.argv[1])
