"""Where a client dials: the server's latest address, and failing that an earlier one. It says why a try has failed."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime

import grpc

from fedcore.api.errors import InputError, RunError
from fedcore.network import channels
from fedcore.network.client import link
from fedcore.tls import certificates
from fedcore.trusted.owner.home import CERTIFICATE, REJOIN, SETTINGS, ClientHome, Settings

log = logging.getLogger("fedcore")

SHUT_OUT = "shut-out.json"
_MOST_FALLBACKS = 3


@dataclass(frozen=True)
class _ShutOut:
    certificate: str
    """Its serial number. Joining again gives another."""


class Routes:
    def __init__(self, home: ClientHome) -> None:
        self._home, self._failures = home, 0
        self._route = self._all()[0]

    @property
    def address(self) -> str:
        """That of the latest try."""
        return self._route[0]

    @contextmanager
    def dialled(self) -> Iterator[grpc.Channel]:
        """Raises `Unreachable` for all that may pass, and the next try then takes the next address."""
        routes = self._all()
        address, name = self._route = routes[self._failures % len(routes)]
        self._failures += 1
        try:
            with link.explained(address), channels.dial(address, name, self._home.credentials()) as channel:
                yield channel
        except link.Untrusted as error:
            raise link.Unreachable(" ".join(str(error).split())) from None
        except link.Unreachable as error:
            if self._failures and (cause := self._cause(str(error))):
                raise link.Unreachable(f"{error}. {cause}") from None
            raise
        except link.ShutOut:
            with suppress(RunError):
                self._home.write_record(SHUT_OUT, _ShutOut(self._serial()))
            raise

    def welcomed(self, announced: str) -> None:
        """`announced` is where a server that has moved asks to be dialled. It has shown its certificate by now."""
        self._failures = 0
        self._notice_return()
        home, settings = self._home, self._home.settings
        if not announced or announced == settings.announced:
            return
        try:
            host = channels.dialable_host(announced)
        except InputError:
            log.warning("The server has announced an address that is not valid, which is ignored.")
            return
        # Another command may have written to it since this process began.
        settings = home.read_record(SETTINGS, Settings, REJOIN)
        # The address that works comes first, so that no run of mistaken moves can push it out.
        fallbacks = [route for route in dict.fromkeys([self._route, *self._all()]) if route[0] != announced]
        moved = replace(settings, address=announced, server_name=host, announced=announced)
        if announced != settings.address:
            home.trail.append("moved", address=announced)
            log.warning("The server is moving to %s. Let this machine dial out to that address.", announced)
        home.write_record(SETTINGS, moved := replace(moved, fallbacks=tuple(fallbacks[:_MOST_FALLBACKS])))
        home.settings = moved

    def _all(self) -> list[tuple[str, str]]:
        settings = self._home.settings
        return [(settings.address, settings.server_name), *settings.fallbacks]

    def _serial(self) -> str:
        return f"{self._home.certificate().serial_number:x}"

    def _notice_return(self) -> None:
        home = self._home
        with suppress(InputError):
            if (record := home.find_record(SHUT_OUT, _ShutOut, "Delete it.")) and record.certificate == self._serial():
                home.trail.append("readmitted")
                log.warning(
                    "The server had shut this client out, and has let it in with no new invitation. Tell the "
                    "coordinator: the server's folder may have been restored from before a revocation."
                )
        (home.path / SHUT_OUT).unlink(missing_ok=True)

    def _cause(self, problem: str) -> str | None:
        """A server that rejects a certificate in the handshake just hangs up."""
        if "Connection refused" in problem:
            return None
        certificate = self._home.certificate()
        if certificates.is_early(certificate):
            return (
                f"{self._home.path / CERTIFICATE} is not valid until {certificate.not_valid_before_utc:%Y-%m-%d %H:%M} "
                f"UTC, and the date here is {datetime.now(UTC):%Y-%m-%d}. If that date is wrong, correct the clock. "
                "If not, the certificate was issued while a clock was fast, and will work in time. "
                f"To connect sooner: {REJOIN}"
            )
        if "Socket closed" in problem:
            return "If this lasts, the server may be rejecting this client's certificate: have its clock checked."
        return None
