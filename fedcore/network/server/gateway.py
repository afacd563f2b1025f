"""The gRPC server. It runs on a thread of its own, turns calls into events, and lets no one in but members."""

import asyncio
import errno
import os
import queue
import socket
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from fedcore.api.errors import FedcoreError, InputError
from fedcore.network import channels
from fedcore.network import wire_pb2 as wire
from fedcore.network.frames import SERVICE
from fedcore.network.server.enrolment import Enrolment
from fedcore.network.server.health import Contacts
from fedcore.network.server.home import ServerHome
from fedcore.network.server.sessions import Event, Limits, Sessions
from fedcore.tls import certificates

_FAREWELL_SECONDS = 1.0
_NOTES_SECONDS = 0.25
_OPEN_FILES = (10_240, 1 << 20)
"""What macOS allows at most, and Linux."""


class Gateway:
    """Every method may be called from the thread that reads `events`."""

    def __init__(self, home: ServerHome, keepalive: float = channels.KEEPALIVE_SECONDS) -> None:
        self.events: queue.Queue[Event] = queue.Queue()
        self._home, self._keepalive = home, keepalive
        self._contacts = Contacts(home)
        self._sessions = Sessions(home, self.events.put, self._contacts)
        self._loop = asyncio.new_event_loop()
        self._stop = asyncio.Event()

    def limit(self, limits: Limits) -> None:
        self._sessions.limits = limits

    def send(self, name: str, frames: Iterator[wire.Frame], *, request: bool = False) -> None:
        """Nothing is kept for a client that is not connected. A request replaces one that has not gone out yet."""
        self._loop.call_soon_threadsafe(self._sessions.send, name, frames, request)

    @contextmanager
    def listening(self) -> Iterator[None]:
        _allow_open_files()
        started: Future[None] = Future()
        thread = threading.Thread(target=self._loop.run_until_complete, args=[self._serve(started)], daemon=True)
        thread.start()
        try:
            started.result()
            yield
        finally:
            self._loop.call_soon_threadsafe(self._stop.set)
            thread.join()
            self._loop.close()

    async def _serve(self, started: Future[None]) -> None:
        try:
            server = await self._start()
        except Exception as error:
            started.set_exception(error)
            return
        started.set_result(None)
        watches = [asyncio.create_task(work) for work in (self._sessions.expel_revoked(), self._keep_notes())]
        await self._stop.wait()
        for watch in watches:
            watch.cancel()
        await self._sessions.close(_FAREWELL_SECONDS)
        await server.stop(_FAREWELL_SECONDS)
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)
        with suppress(FedcoreError):
            self._contacts.save()

    async def _keep_notes(self) -> None:
        while True:
            if self._contacts.is_due:
                with suppress(FedcoreError):
                    await asyncio.to_thread(self._contacts.save)
            await asyncio.sleep(_NOTES_SECONDS)

    async def _start(self) -> grpc.aio.Server:
        bind = self._home.settings.bind
        obstacle = _obstacle(bind)
        if obstacle and obstacle.errno == errno.EADDRINUSE:
            raise self._cannot_listen("the port is in use")
        registry = self._home.registry
        expected = {name: places.uses - places.used for name, places in registry.invited().items()}
        expected |= dict.fromkeys(registry.members(), 1)
        server = grpc.aio.server(options=channels.server_settings(sum(expected.values()), self._keepalive))
        enrolment, answer = Enrolment(self._home, self._contacts), wire.Certificate.SerializeToString
        handlers: dict[str, Any] = {
            # Requests are parsed by the handlers, which can say what was wrong with one.
            "Enrol": grpc.unary_unary_rpc_method_handler(enrolment.enrol, None, answer),
            "Renew": grpc.unary_unary_rpc_method_handler(enrolment.renew, None, answer),
            "Session": grpc.stream_stream_rpc_method_handler(self._sessions.serve, None, wire.Frame.SerializeToString),
        }
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, handlers)])
        status = health.aio.HealthServicer()
        await status.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(status, server)
        try:
            server.add_secure_port(bind, _tls(self._home))
        except RuntimeError:
            raise self._cannot_listen(str(obstacle.strerror).lower() if obstacle else "the port is in use") from None
        await server.start()
        return server

    def _cannot_listen(self, reason: str) -> InputError:
        cure = f'Free the port, or change "bind" in {self._home.path / "server.json"} to an address of this machine.'
        return InputError(f"Cannot listen on {self._home.settings.bind}: {reason}.\n{cure}")


def _allow_open_files() -> None:
    """Each client takes one for its connection and one for a large upload, and a shell allows 1,024 or fewer."""
    if sys.platform != "win32":
        import resource

        allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        for wanted in _OPEN_FILES:
            if 0 <= allowed < wanted:
                with suppress(ValueError, OSError):
                    resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if most < 0 else min(wanted, most), most))


def _obstacle(bind: str) -> OSError | None:
    """gRPC gives no reason when it cannot listen, and is content with just one of a name's addresses."""
    obstacle = None
    try:
        places = socket.getaddrinfo(channels.host_of(bind, "bind"), bind.rpartition(":")[2], type=socket.SOCK_STREAM)
    except OSError as error:
        return error
    for family, *_, place in places:
        try:
            socket.create_server(place, family=family).close()
        except OSError as error:
            obstacle = OSError(error.errno, os.strerror(error.errno or 0))
            if error.errno == errno.EADDRINUSE:
                break
    return obstacle


def _tls(home: ServerHome) -> grpc.ServerCredentials:
    """The server's own key lives in memory only, and its certificate is issued anew whenever that is due."""
    key, host = certificates.new_key(), channels.host_of(home.settings.address)
    current = home.authority.for_server(key.public_key(), host)

    def configuration() -> grpc.ServerCertificateConfiguration:
        pair = (certificates.pem(key), certificates.pem(current))
        return grpc.ssl_server_certificate_configuration([pair], certificates.pem(home.authority.certificate))

    def renewed() -> Any:
        nonlocal current
        if not certificates.is_due(current):
            return None
        current = home.authority.for_server(key.public_key(), host)
        return configuration()

    return grpc.dynamic_ssl_server_credentials(configuration(), renewed, require_client_authentication=True)
