"""What a running server says of itself, for `fedcore server status` and for Prometheus."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from fedcore.api.errors import InputError
from fedcore.network.channels import host_of
from fedcore.network.server.home import ServerHome

FILE = "status.json"


@dataclass(frozen=True)
class Status:
    phase: str = "enrolling"
    job: str | None = None
    round: int = 0
    """The rounds done."""
    rounds: int = 0
    epsilon: float | None = None
    bytes_up: int = 0
    bytes_down: int = 0
    fingerprint: str | None = None
    connected: list[str] = field(default_factory=list)
    accepted: list[str] = field(default_factory=list)
    undecided: list[str] = field(default_factory=list)
    refused: dict[str, str] = field(default_factory=dict)
    contributed: dict[str, int] = field(default_factory=dict)
    """In how many rounds each client's update was counted."""


def read(home: ServerHome) -> tuple[Status, bool]:
    """The latest status, and whether the server is running."""
    running = home.is_running()
    status = home.read_record(FILE, Status, "Delete it.") if (home.path / FILE).exists() else Status()
    if not running:
        # A server that was killed could not say so.
        phase = "interrupted" if status.phase in ("waiting", "training") else status.phase
        status = replace(status, phase=phase, connected=[], undecided=[])
    return status, running


@contextmanager
def exporting(address: str, current: Callable[[], Status]) -> Iterator[None]:
    """Serves Prometheus metrics over plain HTTP. They hold counts only, and no client's name."""
    try:
        from prometheus_client import CollectorRegistry, start_http_server
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
    except ImportError:
        raise InputError("--metrics needs a package that is missing.\nRun `pip install prometheus-client`.") from None

    class Collector:
        def collect(self) -> Iterator[Any]:
            status = current()
            yield GaugeMetricFamily("fedcore_rounds_done", "Rounds that have ended.", status.round)
            yield GaugeMetricFamily("fedcore_rounds_planned", "Rounds in the job.", status.rounds)
            yield GaugeMetricFamily("fedcore_clients_connected", "Clients connected.", len(status.connected))
            yield GaugeMetricFamily("fedcore_clients_refusing", "Clients that refused the job.", len(status.refused))
            yield CounterMetricFamily("fedcore_received_bytes", "Bytes from the clients.", status.bytes_up)
            yield CounterMetricFamily("fedcore_sent_bytes", "Bytes to the clients.", status.bytes_down)
            if status.epsilon is not None:
                yield GaugeMetricFamily(
                    "fedcore_epsilon", "The most that a client has spent on the job.", status.epsilon
                )

    registry = CollectorRegistry()
    registry.register(Collector())
    try:
        host = host_of(address, "--metrics")
        server, _ = start_http_server(int(address.rpartition(":")[2]), host, registry)
    except OSError as error:
        raise InputError(f"--metrics: cannot listen on {address} ({error.strerror}).\nChoose another port.") from None
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()
