import json
import shutil
import socket
import urllib.request
from typing import Annotated

import pytest
from pydantic import AfterValidator

from fedcore import simulate
from fedcore.api.errors import InputError, RunError
from fedcore.network import wire_pb2 as wire
from fedcore.network.server import driver, gathering, hosting
from fedcore.network.server.connections import ConnectionRegistry
from fedcore.network.server.gateway import Gateway
from fedcore.trusted.owner.policy import REFUSALS
from fedcore_strategies import fednova
from tests.support.commands import fedcore
from tests.support.deployment import APP, PATIENCE, Pause, free_port, until
from tests.support.mock_client import MockClient
from tests.support.relay import Relay


def model(federation, out="run"):
    return (federation.folder / out / "model.safetensors").read_bytes()


def left_out(federation):
    return [line["left_out"] for line in federation.history()]


def time_out_the_first_wait_at(clients, monkeypatch):
    def wait(connections, done, seconds, real=ConnectionRegistry.wait):
        if connections.status.fingerprint:
            return real(connections, done, seconds)
        real(connections, lambda: len(connections.connected) == clients, PATIENCE)
        return real(connections, done, 0)

    monkeypatch.setattr(ConnectionRegistry, "wait", wait)


def stop_before_the_model_is_handed_out(federation, monkeypatch):
    """Runs a job that d takes part in, but is not there to see the end of."""
    federation.enrol("a", "b", "c", "d")
    pause = Pause(1)
    server, clients = federation.serve(federation.job(rounds=1), progress=pause), federation.attend(*"abcd")
    pause.wait()
    clients[3].stop()
    with monkeypatch.context() as patch:
        patch.setattr(hosting, "GRACE_SECONDS", 0)
        pause.go.set()
        server.result()
    assert federation.models("d") == []


def test_the_run_waits_for_an_invited_client_and_every_client_gets_the_model(federation):
    federation.enrol("a", "b", "c")
    token, server = federation.invite("d"), federation.serve(federation.job(rounds=1))
    clients = federation.attend("a", "b", "c")
    until(lambda: federation.status().connected == ["a", "b", "c"])
    federation.join("d", token)
    clients += federation.attend("d")
    assert server.result()["clients"] == 4
    for name, client in zip("abcd", clients, strict=True):
        assert (client.result(), federation.models(name)) == (None, [model(federation)])


def test_a_client_that_enrols_while_the_registry_is_read_is_still_waited_for(federation, monkeypatch):
    registry = federation.home.registry
    registry.invite("a", b"invitation", 2**32)

    def then_enrol(read):
        return lambda: (read(), registry.enrol(b"invitation", b"key", b"identity"))[0]

    for name in ("members", "invited"):
        monkeypatch.setattr(registry, name, then_enrol(getattr(registry, name)))
    connections = ConnectionRegistry(federation.home, Gateway(federation.home))
    assert "a" in {*connections.members, *connections.invited}


def test_at_the_timeout_the_run_starts_with_those_who_came(federation, monkeypatch):
    time_out_the_first_wait_at(3, monkeypatch)
    federation.enrol("a", "b", "c")
    federation.invite("absent")
    federation.attend("a", "b", "c")
    assert federation.serve(federation.job(rounds=1)).result()["clients"] == 3


def test_with_too_few_clients_the_run_fails_names_the_absent_and_can_be_started_again(federation):
    federation.invite("lyon")
    for _ in range(2):
        with pytest.raises(RunError, match=r"it needs 3\. Not connected: lyon"):
            federation.serve(federation.job(cohort={"timeout": 0.1})).result()


def test_a_client_revoked_in_mid_run_adds_nothing_more_and_gets_no_model(federation):
    federation.enrol("a", "b", "c", "d")
    pause = Pause(1)
    server, clients = federation.serve(federation.job(), progress=pause), federation.attend(*"abcd")
    pause.wait()
    federation.home.registry.revoke("d")
    pause.go.set()
    server.result()
    with pytest.raises(InputError, match="revoked"):
        clients[3].result()
    assert (left_out(federation), federation.models("d")) == ([{}, {"d": "left"}], [])


def test_a_new_identity_under_an_old_name_has_no_part_in_the_run_under_way(federation):
    federation.enrol("a", "b", "c", "d")
    pause = Pause(1)
    server, clients = federation.serve(federation.job(), progress=pause), federation.attend(*"abcd")
    pause.wait()
    clients[3].stop()
    shutil.rmtree(federation.folder / "d")
    federation.join("d")
    with MockClient(federation, "d") as newcomer:
        pause.go.set()
        newcomer.decide()
        server.result()
        with pytest.raises(StopIteration):
            newcomer.request()
    assert left_out(federation) == [{}, {"d": "left"}]


def test_a_client_that_stays_away_is_left_out_and_one_with_a_new_tls_key_comes_back(federation, monkeypatch):
    monkeypatch.setattr(driver, "GRACE_SECONDS", 0)
    federation.enrol("a", "b", "c", "d")
    first, second = Pause(1), Pause(2)
    first.rounds = lambda *now, own=first.rounds: (own(*now), second.rounds(*now))
    server, clients = federation.serve(federation.job(rounds=3), progress=first), federation.attend(*"abcd")
    first.wait()
    clients[3].stop()
    first.go.set()
    second.wait()
    federation.join("d")
    [back] = federation.attend("d")
    second.go.set()
    server.result()
    assert left_out(federation)[:2] == [{}, {"d": "silent"}]
    back.result()
    assert federation.models("d") == [model(federation)]


def test_an_upload_cut_halfway_is_sent_again_and_counts_once(federation):
    federation.enrol("a", "b", "c")
    job = federation.job(rounds=1, app=APP | {"hidden": [1100, 1100]})
    simulate(job, out=federation.folder / "simulated")
    with Relay(federation.port) as relay:
        # The upload has 4.8 MB, and all that goes up before it a few kB.
        relay.cut_at = 2_500_000
        federation.edit("a", "client.json", federation.address, relay.address)
        federation.attend("a", "b", "c")
        federation.serve(job).result()
        assert (relay.cuts, relay.bytes_up > 7_000_000) == (1, True)
    assert model(federation) == model(federation, "simulated")
    assert [(line["clients"], line["retries"]) for line in federation.history()] == [(3, 0)]


def test_a_client_that_missed_the_end_gets_the_model_from_a_later_server(federation, monkeypatch):
    stop_before_the_model_is_handed_out(federation, monkeypatch)
    federation.serve()
    federation.attend("d")[0].result()
    assert federation.models("d") == [model(federation)]
    until(lambda: not federation.home.registry.owed("d"))


def test_a_client_is_never_handed_another_runs_model_from_a_reused_folder(federation, monkeypatch, log):
    stop_before_the_model_is_handed_out(federation, monkeypatch)
    shutil.rmtree(federation.folder / "run")
    simulate(federation.job(seed=7), out=federation.folder / "run")
    federation.serve()
    federation.attend("d")
    until(lambda: "holds another run" in log.text or federation.models("d"))
    assert federation.models("d") == []


def test_a_resumed_run_remembers_who_refused_and_must_be_the_same_job(federation):
    federation.enrol("a", "b", "c")
    federation.enrol("strict", max_epsilon=1)
    job, pause = federation.job(), Pause(1)
    server = federation.serve(job, progress=pause)
    federation.attend("a", "b", "c", "strict")
    pause.wait()
    server.stop()
    assert federation.status().phase == "interrupted"
    for options, resume, words in (
        ({}, False, "--resume"),
        ({"seed": 1}, True, "seed was 0"),
        ({"rounds": 3}, True, "agreed to 2"),
    ):
        with pytest.raises(InputError, match=words):
            federation.serve(federation.job(**options), resume=resume).result()
    summary = federation.serve(job, resume=True).result()
    assert (summary["rounds"], summary["refused"]) == (2, {"strict": REFUSALS["needs_dp"]})


def test_status_shows_each_answer_while_the_server_waits(federation):
    federation.enrol("yes", "no", "maybe", "gone", "back")
    for name in ("gone", "back"):
        federation.home.registry.revoke(name)
    federation.serve(federation.job())
    until(lambda: federation.status().phase == "waiting")
    with (
        MockClient(federation, "yes") as yes,
        MockClient(federation, "no") as no,
        MockClient(federation, "maybe") as maybe,
    ):
        yes.decide()
        no.decide(wire.Decision.REFUSED, "owner")
        maybe.decide(wire.Decision.UNDECIDED)
        federation.invite("back")
        until(lambda: (now := federation.status()).accepted and now.refused and now.undecided)
        rows = [" ".join(line.split()) for line in fedcore("server", "status", federation.home.path).out.splitlines()]
        shown = json.loads(fedcore("server", "status", federation.home.path, "--json").out)
    assert {
        'Job "job": waiting, 0 of 2 rounds done.',
        "yes connected accepted",
        "no connected refused: its owner said no",
        "maybe connected awaits its owner's approval",
        "gone revoked",
        "back invited",
    } <= set(rows)
    assert (shown["running"], shown["clients"]["yes"]) == (True, "connected")


def test_an_owner_is_not_left_deciding_on_a_run_that_has_started_without_them(federation, monkeypatch):
    time_out_the_first_wait_at(3, monkeypatch)
    monkeypatch.setattr(gathering, "GRACE_SECONDS", 0)
    federation.enrol("a", "b", "c", "late")
    pause = Pause(0)
    federation.serve(federation.job(rounds=1000), progress=pause)
    federation.attend("a", "b", "c")
    pause.wait()
    with MockClient(federation, "late") as late:
        pause.go.set()
        late.decide(wire.Decision.UNDECIDED)
        assert "started without this client" in late.expect("ending").summary


def test_prometheus_gets_counts_and_no_names(federation):
    def scrape():
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{address}/metrics", timeout=PATIENCE) as page:
            return page.read().decode()

    names, address, pause = ("leeds", "lyon", "porto"), f"127.0.0.1:{free_port()}", Pause(2)
    federation.enrol(*names)
    federation.serve(federation.job(rounds=3, privacy={"epsilon": 2.0}), metrics=address, progress=pause)
    federation.attend(*names)
    pause.wait()
    page = scrape()
    values = {name: float(value) for name, value in (line.split() for line in page.splitlines() if line[0] != "#")}
    assert (values["fedcore_clients_connected"], values["fedcore_rounds_planned"]) == (3, 3)
    assert values["fedcore_rounds_done"] >= 1
    assert 0 < values["fedcore_epsilon"] < 2 < values["fedcore_received_bytes_total"]
    assert not any(name in page for name in names)


def test_a_metrics_port_in_use_is_refused(federation):
    with socket.create_server(("127.0.0.1", 0)) as other, pytest.raises(InputError, match="--metrics: cannot listen"):
        federation.serve(metrics=f"127.0.0.1:{other.getsockname()[1]}").result()


def test_a_job_that_clients_would_read_otherwise_is_never_offered(federation, monkeypatch):
    class Switched(fednova.FedNova):
        tau_eff: Annotated[float | None, AfterValidator(lambda value: value or None)] = 1.0

    monkeypatch.setattr(fednova, "FedNova", Switched)
    job = federation.job(strategy={"name": "fednova", "tau_eff": 0})
    with pytest.raises(InputError, match=r"strategy\.tau_eff: clients would read 1\.0 where the server has None"):
        federation.serve(job).result()
