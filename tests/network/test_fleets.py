"""Deployed runs that are open, asynchronous, compressed or block-wise."""

import threading

import pytest

from fedcore import simulate
from fedcore.api.errors import InputError
from fedcore.network.server import driver, gathering, hosting
from fedcore.network.server.connections import ConnectionRegistry
from fedcore.server.downloads import Downloads
from fedcore.trusted import messages as m
from fedcore.trusted.owner import last_model
from fedcore.trusted.owner.participation import Participation
from tests.support.deployment import APP, PATIENCE, Pause, until

OPEN = {"jobs.allow_open": True}
WIDE = APP | {"hidden": [48, 48]}


@pytest.fixture(autouse=True)
def _short_grace(monkeypatch):
    monkeypatch.setattr(driver, "OPEN_GRACE_SECONDS", 1)
    monkeypatch.setattr(hosting, "OPEN_GRACE_SECONDS", 0)


def model(federation, out="run"):
    return (federation.folder / out / "model.safetensors").read_bytes()


def contributors(federation):
    return [line["contributors"] for line in federation.history()]


def volunteer(federation, token, *folders):
    for folder in folders:
        federation.join(folder, token, policy=OPEN)
    return federation.attend(*folders)


def test_a_secure_run_finishes_although_every_original_client_is_replaced(federation, monkeypatch):
    introduced = []

    def introduce(connections, name, peers, real=ConnectionRegistry.introduce):
        introduced.append(size := real(connections, name, peers))
        return size

    monkeypatch.setattr(ConnectionRegistry, "introduce", introduce)
    token, pause = federation.invite("v", uses=100), Pause(1)
    server = federation.serve(federation.job(rounds=3, cohort={"open": True}), progress=pause)
    originals = volunteer(federation, token, "a", "b", "c")
    pause.wait()
    for client in originals:
        client.stop()
    pause.go.set()
    newcomers = volunteer(federation, token, "d", "e", "f")

    summary = server.result()
    assert contributors(federation) == [["v-1", "v-2", "v-3"], *[["v-4", "v-5", "v-6"]] * 2]
    assert (summary["aggregation"], summary["clients"], summary["test_clients"]) == ("secure", 6, 3)
    assert federation.status().contributed == {f"v-{n}": 1 + (n > 3) for n in range(1, 7)}
    assert sum(map(bool, introduced)) == 6, "Each client is told of its peers once, and of no others."
    assert [client.result() for client in newcomers] == [None] * 3
    assert federation.client("d").trust().peers == {}
    federation.serve()
    federation.attend("a")[0].result()
    assert federation.models("a") == federation.models("f") == [model(federation)]


def test_a_resumed_run_knows_its_newcomers_and_gives_no_name_a_new_key(federation):
    federation.enrol("a", "b", "c", "d", policy=OPEN)
    job = federation.job(rounds=1000, cohort={"open": True})
    server = federation.serve(job)
    clients = federation.attend("a", "b", "c")
    until(lambda: federation.status().phase == "training")
    [newcomer] = federation.attend("d")
    until(lambda: "d" in federation.status().contributed)
    server.stop()
    newcomer.stop()
    (federation.folder / "d/identity.key").unlink()
    federation.enrol("d")

    pause = Pause(federation.status().round + 2)
    federation.serve(job, resume=True, progress=pause)
    pause.wait()
    pause.go.set()
    with pytest.raises(InputError, match="does not list this client with its own key"):
        federation.attend("d")[0].result()
    assert contributors(federation)[-1] == ["a", "b", "c"]
    assert federation.status().accepted == ["a", "b", "c", "d"] and all(client.is_alive() for client in clients)


def test_a_run_that_nobody_may_join_stops_at_once_and_names_the_key(federation):
    federation.enrol("a", "b", "c")
    server = federation.serve(federation.job(cohort={"open": True}))
    federation.attend("a")
    with pytest.raises(InputError, match=r"a refused: .*jobs\.allow_open"):
        server.result()


def test_an_asynchronous_run_goes_on_without_a_client_that_has_gone(federation, monkeypatch):
    for module in (driver, gathering, hosting):
        monkeypatch.setattr(module, "GRACE_SECONDS", 0.5)
    federation.enrol(*"abcde", policy={"jobs.allow_asynchronous": True})
    job = federation.job(rounds=5, cohort={"asynchronous": True, "size": 3}, evaluation={"every": 5})
    pause = Pause(2)
    server, clients = federation.serve(job, progress=pause), federation.attend(*"abcde")
    pause.wait()
    clients.pop().stop()
    pause.go.set()
    assert server.result()["skipped_rounds"] == 0
    assert any(line["staleness"] for line in federation.history())
    assert "e" not in contributors(federation)[-1]
    assert [client.result() for client in clients] == [None] * 4


def test_a_client_that_misses_the_deadline_skips_the_rounds_that_have_gone_by(federation, monkeypatch):
    asked, free = [], threading.Event()

    def answer(part, request, real=Participation.answer):
        if threading.current_thread() in slow and isinstance(request, m.Invite) and request.tag.sum == "update":
            asked.append(request.tag.round)
            free.wait(PATIENCE)
        return real(part, request)

    monkeypatch.setattr(Participation, "answer", answer)
    federation.enrol(*"abcd")
    slow, pause = federation.attend("d"), Pause(3)
    job = federation.job(rounds=4, cohort={"deadline": 0.5, "retries": 100}, evaluation={"every": 4})
    server, _ = federation.serve(job, progress=pause), federation.attend(*"abc")
    pause.wait()
    free.set()
    pause.go.set()
    assert server.result()["test_clients"] == 4
    assert [line["left_out"] for line in federation.history()[:3]] == [{"d": "silent"}] * 3
    assert asked[0] == 1 and 2 not in asked


@pytest.mark.parametrize("options", [{"compression": {"bits": 4, "rank": 2}}, {"blocks": {"most": 1}}])
def test_a_job_gives_the_simulations_bytes_and_a_restart_costs_no_whole_model(federation, monkeypatch, options):
    federation.enrol(*"abc")
    job, pause, whole = federation.job(app=WIDE, rounds=3, **options), Pause(1), []
    simulate(job, out=federation.folder / "simulated")

    def fill_in(downloads, invite, lacks, real=Downloads.fill_in):
        filled = real(downloads, invite, lacks)
        whole.extend([invite.tag.round] * bool(filled.model))
        return filled

    monkeypatch.setattr(Downloads, "fill_in", fill_in)
    server, clients = federation.serve(job, progress=pause), federation.attend(*"abc")
    pause.wait()
    clients[0].stop(), clients[1].stop()
    next(federation.folder.glob(f"b/runs/*/{last_model.FILE}")).write_bytes(b"damaged")
    clients[:2] = federation.attend("a", "b")
    pause.go.set()
    server.result()
    assert [client.result() for client in clients] == [None] * 3
    assert federation.models("a") == [model(federation)] == [model(federation, "simulated")]
    assert whole == [1, 1, 1, 2], "The statistics change the first model. After that only b needs a whole one."
    assert not list(federation.folder.glob(f"*/runs/*/{last_model.FILE}"))
