import importlib.metadata
import itertools
import os
import socket
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from fedcore.api.errors import InputError
from fedcore.codecs.codec import Encoded
from fedcore.network import channels, frames
from fedcore.network import wire_pb2 as wire
from fedcore.network.client import link
from fedcore.network.server import home
from fedcore.network.server.gateway import Gateway
from fedcore.network.server.sessions import Connected, Disconnected, Limits
from tests.support.deployment import PATIENCE, free_port, until
from tests.support.mock_client import MockClient
from tests.support.relay import Relay

ROOT = Path(__file__).parents[2]


def take(gateway):
    event = gateway.events.get(timeout=PATIENCE)
    event.handled.set_result(None)
    return event.what


def health(federation, service=""):
    with channels.dial(federation.address, "127.0.0.1", federation.client("a").credentials()) as channel:
        request = health_pb2.HealthCheckRequest(service=service)
        return health_pb2_grpc.HealthStub(channel).Check(request, timeout=PATIENCE).status


@pytest.fixture
def proxy(federation, monkeypatch):
    federation.enrol("a")
    for name in ("grpc_proxy", "http_proxy", "no_proxy", "no_grpc_proxy"):
        monkeypatch.delenv(name, raising=False)
    with federation.listening(), Relay(federation.port, proxy=True) as relay:
        monkeypatch.setenv("https_proxy", f"http://{relay.address}")
        yield relay


def test_a_message_far_over_4_mib_travels_both_ways(federation):
    [client], message = federation.enrol("a"), Encoded(os.urandom(1_500_000), os.urandom(20 << 20))
    with (
        federation.listening() as gateway,
        channels.dial(federation.address, "127.0.0.1", client.credentials()) as channel,
    ):
        gateway.limit(Limits(*map(len, message)))
        session = link.Link(channel, "a", client.path)
        session.send(frames.parcel(message))
        assert (take(gateway), take(gateway).take()) == (Connected(), message)
        gateway.send("a", frames.parcel(message))
        welcome = wire.Welcome(agenda=wire.Agenda())
        assert (session.receive(PATIENCE), session.receive(PATIENCE).take()) == (welcome, message)
        session.close(flush=False)
    assert not list(federation.folder.rglob("tmp*"))


def test_pings_keep_a_session_alive_through_a_long_silence(federation):
    federation.enrol("a")
    with (
        federation.listening(keepalive=1) as gateway,
        Relay(federation.port) as relay,
        MockClient(federation, "a", address=relay.address, keepalive=1) as client,
    ):
        assert take(gateway) == Connected()
        # By default a client stops after two pings without data, and a server hangs up after three.
        for _ in range(7):
            time.sleep(0.7)
            until(lambda before=relay.bytes_up: relay.bytes_up > before)
        gateway.send("a", iter([wire.Frame(offer=wire.Offer(job="still here"))]))
        assert (client.expect("offer").job, relay.connections) == ("still here", 1)


def test_the_server_allows_pings_as_often_as_a_client_sends_them():
    server, client = dict(channels.server_settings(3)), dict(channels.client_settings("fl.example.org"))
    assert server["grpc.http2.min_ping_interval_without_data_ms"] < client["grpc.keepalive_time_ms"]
    for settings in (server, client):
        assert settings["grpc.keepalive_permit_without_calls"] == 1
        assert settings["grpc.http2.max_pings_without_data"] == 0


def test_both_ends_notice_a_connection_that_died_silently(federation):
    federation.enrol("a")
    with (
        federation.listening(keepalive=1) as gateway,
        Relay(federation.port) as relay,
        MockClient(federation, "a", address=relay.address, keepalive=1) as client,
    ):
        assert take(gateway) == Connected()
        relay.stalled = True
        assert take(gateway) == Disconnected(rejected=False)
        assert client.refusal()[0] == grpc.StatusCode.UNAVAILABLE


def test_a_second_server_cannot_share_the_port(federation, tmp_path):
    federation.enrol("a")
    home.init(tmp_path / "second", federation.address, None)
    with federation.listening():
        with (
            pytest.raises(InputError, match="the port is in use"),
            Gateway(home.ServerHome(tmp_path / "second")).listening(),
        ):
            pass
        with pytest.raises(OSError, match="in use"):
            socket.create_server(("127.0.0.1", federation.port), reuse_port=True)
        assert health(federation) == health_pb2.HealthCheckResponse.SERVING


def test_a_port_in_use_on_just_one_address_of_a_name_is_refused(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as other:
        home.init(tmp_path / "server", f"localhost:{other.getsockname()[1]}", None)
        with (
            pytest.raises(InputError, match="the port is in use"),
            Gateway(home.ServerHome(tmp_path / "server")).listening(),
        ):
            pass


def test_a_server_listens_on_its_bind_address_under_the_name_that_clients_dial(tmp_path):
    bind = f"127.0.0.1:{free_port()}"
    home.init(tmp_path / "server", "fl.example.org:443", bind)
    server = home.ServerHome(tmp_path / "server")
    credentials = server.invite("a", timedelta(hours=1)).credentials

    def renew(name):
        with link.explained(bind), channels.dial(bind, name, credentials) as channel:
            link.ask_for_certificate(channel, "Renew", wire.Renewal())

    with Gateway(server).listening():
        with pytest.raises(InputError, match="belongs to no enrolled client"):
            renew("fl.example.org")
        with pytest.raises(InputError, match="did not issue for it"):
            renew("other.example.org")


def test_the_proxy_is_not_used_for_loopback(federation, proxy):
    assert health(federation) == health_pb2.HealthCheckResponse.SERVING
    assert proxy.connections == 0


def test_the_proxy_is_used_for_any_other_host_unless_no_proxy_lists_it(federation, proxy, monkeypatch):
    # Loopback stands in for another host, so that nothing leaves the machine even if the proxy is ignored.
    monkeypatch.setattr(channels, "is_loopback", lambda _: False)
    with MockClient(federation, "a"):
        assert [line.split()[:2] for line in proxy.asked] == [["CONNECT", federation.address]]
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with MockClient(federation, "a"):
        assert proxy.connections == 1


def test_only_loopback_is_taken_for_loopback():
    assert all(map(channels.is_loopback, ["127.0.0.1", "127.8.9.1", "::1", "LocalHost"]))
    assert not any(map(channels.is_loopback, ["fl.example.org", "localhost.example.org", "192.0.2.1", "2001:db8::1"]))


def test_the_health_service_answers_a_member_and_nobody_else(federation):
    federation.enrol("a")
    anonymous = grpc.ssl_channel_credentials(federation.client("a").credentials().authority)
    direct = [("grpc.enable_http_proxy", 0)]
    with federation.listening():
        assert health(federation) == health(federation, frames.SERVICE) == health_pb2.HealthCheckResponse.SERVING
        for channel in (
            grpc.secure_channel(federation.address, anonymous, direct),
            grpc.insecure_channel(federation.address, direct),
        ):
            with channel, pytest.raises(grpc.RpcError) as caught:
                health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=PATIENCE)
            assert caught.value.code() == grpc.StatusCode.UNAVAILABLE


def test_the_server_stops_though_a_client_has_stopped_reading(federation):
    federation.enrol("a", "b")
    with federation.listening() as gateway:
        clients = [MockClient(federation, name) for name in "ab"]
        assert [take(gateway), take(gateway)] == [Connected()] * 2
        for name in "ab":
            gateway.send(name, frames.parcel(Encoded(b"", bytes(100 << 20))))
        federation.home.registry.revoke("a")
        assert take(gateway) == Disconnected(rejected=False)
    for client in clients:
        client.__exit__()


def test_pauses_between_tries_grow_to_a_limit():
    pauses = list(itertools.islice(link.pauses(), 40))
    assert pauses[0] <= 0.25
    assert all(5 <= pause <= 10 for pause in pauses[20:])


def test_the_generated_code_is_current_and_suits_the_protobuf_that_flower_allows(tmp_path):
    command = ["-m", "grpc_tools.protoc", "--proto_path=.", f"--python_out={tmp_path}", f"--pyi_out={tmp_path}"]
    subprocess.run([sys.executable, *command, "fedcore/network/wire.proto"], cwd=ROOT, check=True)
    for name in ("fedcore/network/wire_pb2.py", "fedcore/network/wire_pb2.pyi"):
        assert (tmp_path / name).read_text() == (ROOT / name).read_text(), "Run `make proto`."
    assert importlib.metadata.version("protobuf").startswith("6.")
