"""One client misbehaves, or a disk fills. It gets a clear refusal, and the run goes on for the others."""

import errno
import os
import tempfile
import threading

import grpc
import pytest
import torch

from fedcore import simulate
from fedcore.api.errors import InputError, RunError
from fedcore.codecs.codec import Encoded
from fedcore.disk import files
from fedcore.network import frames
from fedcore.network import wire_pb2 as wire
from fedcore.network.channels import CHUNK
from fedcore.network.client import link
from fedcore.network.server import sessions
from fedcore.trusted import messages as m
from fedcore.trusted.contract import Contract
from tests.support.commands import fedcore
from tests.support.deployment import Pause, until
from tests.support.mock_client import MockClient, hello

Code = grpc.StatusCode
PLAIN = {"aggregation": {"method": "mean"}, "rounds": 1}


def parcel(head, tensors=0):
    return wire.Frame(parcel=wire.Parcel(head_size=head, tensors_size=tensors))


def no_space(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize(
    ("sent", "code", "words"),
    [
        ([hello("b")], Code.PERMISSION_DENIED, "cannot speak for another client"),
        ([hello("a", protocol=1)], Code.FAILED_PRECONDITION, "protocol 2, and this client 1"),
        ([parcel(1)], Code.INVALID_ARGUMENT, "must start with Hello"),
        ([], Code.INVALID_ARGUMENT, "must start with Hello"),
        ([b"\xff\xff\xff"], Code.INVALID_ARGUMENT, "cannot be parsed"),
        ([hello("a"), hello("b")], Code.INVALID_ARGUMENT, "cannot come now"),
        ([hello("a"), wire.Frame(chunk=b"x")], Code.INVALID_ARGUMENT, "cannot come now"),
        ([hello("a"), parcel(1)], Code.INVALID_ARGUMENT, "limit is 0"),
        ([hello("a"), wire.Frame(chunk=bytes(2 * CHUNK))], Code.RESOURCE_EXHAUSTED, "larger than max"),
    ],
)
def test_a_broken_session_is_ended_with_the_reason(federation, monkeypatch, sent, code, words):
    if not sent:
        monkeypatch.setattr(sessions, "HELLO_SECONDS", 0.05)
    federation.enrol("a", "b")
    federation.serve()
    until(lambda: (federation.home.path / "status.json").exists())
    with MockClient(federation, "a", greet=False) as mock:
        mock.say(*sent)
        given, details = mock.refusal()
    assert (given, words in details) == (code, True)


def test_a_client_of_another_protocol_exits_and_is_not_sent_for_a_new_invitation(federation, monkeypatch):
    [client] = federation.enrol("a")
    monkeypatch.setattr(link, "PROTOCOL", link.PROTOCOL + 1)
    with federation.listening():
        result = fedcore("client", "run", client.path)
    assert (result.status, result.err.endswith("Install matching releases.\n")) == (2, True)


def test_a_second_process_with_the_same_certificate_ends_the_first(federation):
    federation.enrol("a")
    with federation.listening(), MockClient(federation, "a") as first, MockClient(federation, "a"):
        assert "Another process has connected" in first.refusal()[1]


def test_a_flood_waits_in_the_clients_own_connection(federation):
    federation.enrol("a", "b")
    with federation.listening() as gateway, MockClient(federation, "a") as flooder:
        gateway.events.get().handled.set_result(None)
        flooder.say(*[wire.Frame(receipt=wire.Receipt())] * 1000)
        assert gateway.events.get().client == "a"
        with MockClient(federation, "b"):
            assert (gateway.events.get().client, gateway.events.qsize()) == ("b", 0)


def upload(tag, words):
    return list(frames.parcel(m.encode(m.Upload(tag, words))))


BAD_UPLOADS = {
    "oversized": lambda *_: [parcel(10, 1 << 40)],
    "longer than announced": lambda *_: [parcel(2), wire.Frame(chunk=b"abc")],
    "not protobuf": lambda *_: [b"\xff\xff\xff"],
    "not a message": lambda *_: list(frames.parcel(Encoded(b"\xc1", b"garbage"))),
    "wrong shape": lambda tag, length: upload(tag, torch.ones(length - 1, dtype=torch.int32)),
    "wrong type": lambda tag, length: upload(tag, torch.full([length], torch.nan)),
}


@pytest.mark.parametrize("fault", BAD_UPLOADS)
def test_a_bad_upload_is_left_out_and_the_others_get_the_model_that_they_would_have_alone(federation, log, fault):
    federation.enrol("a", "b", "c")
    job = federation.job(**PLAIN)
    expected = simulate(job, out=federation.folder / "simulated")
    federation.enrol("mock")
    for name in "abc":
        federation.edit(name, "policy.toml", "require_secure_aggregation = true", "require_secure_aggregation = false")
    server = federation.serve(job)
    until(lambda: federation.status().phase == "waiting")
    with MockClient(federation, "mock") as mock:
        federation.attend("a", "b", "c")
        mock.decide()
        while (invite := mock.request()).tag.sum != "update":
            mock.reply(m.Decline(invite.tag, "no_rows"))
        mock.reply(m.Ready(invite.tag))
        mock.say(*BAD_UPLOADS[fault](invite.tag, Contract.of(job).manifest(mock.request(), b"").encoding.length))
        until(lambda: "Round 1 went on without mock (a malformed answer)" in log.text)
        if fault == "oversized":
            assert "1,099,511,627,786 bytes, and this job's limit is" in mock.refusal()[1]
    federation.home.registry.revoke("mock")
    assert server.result()["metrics"] == expected.summary["metrics"]
    assert federation.models("a") == [(federation.folder / "simulated/model.safetensors").read_bytes()]


def test_a_refusal_is_reported_in_the_servers_own_words(federation):
    federation.enrol("a", "b", "c")
    server = federation.serve(federation.job())
    until(lambda: federation.status().phase == "waiting")
    with MockClient(federation, "a") as a, MockClient(federation, "b") as b, MockClient(federation, "c") as c:
        a.decide(wire.Decision.REFUSED, "budget")
        b.decide(wire.Decision.REFUSED, "\x1b[2J free text")
        c.decide()
        with pytest.raises(InputError, match="a refused: the job would overspend") as caught:
            server.result()
        assert not c.expect("ending").completed
    assert "free text" not in str(caught.value) + fedcore("server", "status", federation.home.path).out


@pytest.mark.parametrize("full", ["checkpoint", "upload"])
def test_a_full_disk_stops_the_server_blaming_no_client_and_the_run_resumes(federation, monkeypatch, log, full):
    federation.enrol("a", "b", "c")
    job, pause = federation.job(), Pause(1)
    simulate(job, out=federation.folder / "simulated")
    server, clients = federation.serve(job, progress=pause), federation.attend("a", "b", "c")
    pause.wait()
    owner, name = (files.os, "fsync") if full == "checkpoint" else (tempfile.SpooledTemporaryFile, "write")
    real = getattr(owner, name)

    def failing(*arguments):
        thread = threading.current_thread()
        return (no_space if thread is server or "run_until_complete" in thread.name else real)(*arguments)

    with monkeypatch.context() as patch, pytest.raises(RunError, match=r"No space left on device\).\nMake room"):
        patch.setattr(owner, name, failing)
        pause.go.set()
        server.result()
    assert "malformed" not in log.text
    assert federation.serve(job, resume=True).result()["rounds"] == 2
    assert [client.result() for client in clients] == [None] * 3
    assert federation.models("a") == [(federation.folder / "simulated/model.safetensors").read_bytes()]


def test_a_client_with_a_full_disk_says_so_and_the_others_go_on(federation, monkeypatch):
    def add(staging, frame, real=frames.Staging.add):
        return no_space() if staging.folder.name == "d" else real(staging, frame)

    def start(staging, head, tensors, folder, real=frames.Staging.__init__):
        staging.folder = folder
        real(staging, head, tensors, folder)

    monkeypatch.setattr(frames.Staging, "__init__", start)
    monkeypatch.setattr(frames.Staging, "add", add)
    federation.enrol("a", "b", "c", "d")
    server, clients = federation.serve(federation.job(rounds=1)), federation.attend("a", "b", "c", "d")
    with pytest.raises(RunError, match="No space left on device"):
        clients[3].result()
    federation.home.registry.revoke("d")
    assert server.result()["status"] == "completed"


def test_an_enrolment_that_the_server_cannot_store_leaves_the_invitation_good(federation, monkeypatch):
    def full(*_):
        raise RunError("database or disk is full")

    token = federation.invite("a")
    with federation.listening():
        with monkeypatch.context() as patch, pytest.raises(RunError, match="disk, which may be full"):
            patch.setattr(federation.home.registry, "enrol", full)
            patch.setattr("fedcore.network.client.joining.WAIT_SECONDS", 0)
            federation.join("a", token)
        federation.join("a", token)
