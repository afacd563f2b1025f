"""Real Dask workers, on loopback."""

import os
import socket
from pathlib import Path

import pytest
import torch

from fedcore import Job, simulate
from fedcore.api import InputError
from fedcore.api.errors import RunError
from fedcore.simulation import cluster
from tests.support.toy import write_clients

distributed = pytest.importorskip("distributed")

APP = """
import os
from pathlib import Path

from tests.support.toy import Toy


class Fragile(Toy):
    folder: Path

    def loss(self, outputs, targets):
        turns = self.folder / f"{os.getpid()}.turns"
        with turns.open("a") as file:
            file.write(".")
        if os.getpid() != PARENT and turns.stat().st_size == 15 and not (self.folder / "died").exists():
            (self.folder / "died").touch()
            os._exit(1)
        return super().loss(outputs, targets)
"""


def job_in(folder, **simulation):
    (folder / "app.py").write_text(APP.replace("PARENT", str(os.getpid())))
    options = {"files": write_clients(folder, [30, 50, 20, 40, 60, 35]), "masks": False} | simulation
    app = {"name": f"{folder}/app.py:Fragile", "folder": folder}
    return Job(rounds=4, app=app, strategy={"name": "scaffold"}, simulation=options)


def assert_same(found, expected):
    torch.testing.assert_close(found.model.state_dict(), expected.model.state_dict())
    assert [line["clients"] for line in found.history] == [6] * 4
    assert found.metrics == pytest.approx(expected.metrics, rel=1e-4)


def test_two_workers_give_the_model_of_one_process_though_one_of_them_dies(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
    addresses, workers = [], cluster.Cluster._workers
    monkeypatch.setattr(cluster.Cluster, "_workers", lambda self: addresses.extend(found := workers(self)) or found)
    assert_same(simulate(job_in(tmp_path, workers=2)), simulate(job_in(tmp_path)))
    assert {address.rpartition(":")[0] for address in addresses} == {"tls://127.0.0.1"}
    assert (tmp_path / "died").exists() and "A worker was lost" in caplog.text
    assert len(list(tmp_path.glob("*.turns"))) >= 3


def test_a_run_joins_a_cluster_that_is_running_and_leaves_no_data_there(tmp_path):
    options = {"processes": False, "protocol": "tcp", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=2, **options) as running:
        found = simulate(job_in(tmp_path, scheduler=running.scheduler_address))
        assert len(running.workers) == 2 and not cluster._shards
    assert_same(found, simulate(job_in(tmp_path)))


def test_losing_the_cluster_ends_the_run_with_a_cure(tmp_path, monkeypatch):
    submit = cluster.Cluster._submit
    monkeypatch.setattr(cluster.Cluster, "_submit", lambda self, *task: self._client.close() or submit(self, *task))
    options = {"processes": False, "protocol": "tcp", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=1, **options) as running, pytest.raises(RunError, match="and resume"):
        simulate(job_in(tmp_path, scheduler=running.scheduler_address))


def test_a_scheduler_that_is_not_there_is_refused_before_anything_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr(cluster, "_CONNECT_SECONDS", 0.2)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match="no Dask scheduler answers"):
            simulate(job_in(tmp_path, scheduler=f"tcp://127.0.0.1:{closed.getsockname()[1]}"), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
