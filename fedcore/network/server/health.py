"""How each client stands with the server: when it was last heard from, its release, and its certificate."""

import threading
import time
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta

from cryptography import x509

from fedcore.api.errors import InputError
from fedcore.network.server.home import ServerHome

FILE = "contacts.json"
_REFRESH_SECONDS = 60
_SOON = timedelta(days=60)


@dataclass(frozen=True)
class Health:
    """Times are in ISO 8601, in UTC. None stands for what the server has not seen yet."""

    name: str
    connected: bool
    revoked: bool
    last_contact: str | None
    version: str | None
    certificate_expires: str | None
    warning: str | None
    """What the coordinator should see to, in a sentence."""


@dataclass(frozen=True)
class _Contact:
    seen: float
    expires: float
    version: str | None = None
    address: str | None = None
    """The server's, as the client was last told it."""
    connected: bool = False


@dataclass(frozen=True)
class _Record:
    clients: dict[str, _Contact] = field(default_factory=dict)


def health(home: ServerHome) -> list[Health]:
    """Every enrolled client, by name. It reads the folder, so any process may ask."""
    contacts, running, address = _read(home), home.is_running(), home.read_settings().address
    found = []
    for name, member in home.registry.members().items():
        if (contact := contacts.get(name)) is None:
            found.append(Health(name, False, member.revoked, None, None, None, None))
            continue
        connected = running and contact.connected and not member.revoked
        warning = None if member.revoked else _warning(contact, address)
        seen, expires = _iso(contact.seen), _iso(contact.expires)
        found.append(Health(name, connected, member.revoked, seen, contact.version, expires, warning))
    return found


class Contacts:
    """The running server's notes. They are saved now and then, so that a thousand clients do not cost as many syncs."""

    def __init__(self, home: ServerHome) -> None:
        self._home, self._saved, self._changed = home, 0.0, True
        self._saving = threading.Lock()
        self._clients = {name: replace(contact, connected=False) for name, contact in _read(home).items()}

    def issued(self, name: str, certificate: x509.Certificate, address: str) -> None:
        now, expires = time.time(), certificate.not_valid_after_utc.timestamp()
        known = self._clients.get(name, _Contact(now, expires))
        self._note(name, replace(known, seen=now, expires=expires, address=known.address or address))

    def connected(self, name: str, certificate: x509.Certificate, version: str, address: str) -> None:
        # The version is the client's own word, and ends up on a terminal.
        version = "".join(each for each in version[:40] if each.isascii() and (each.isalnum() or each in ".+-!"))
        expires = certificate.not_valid_after_utc.timestamp()
        self._note(name, _Contact(time.time(), expires, version or None, address, connected=True))

    def disconnected(self, name: str) -> None:
        self._note(name, replace(self._clients[name], seen=time.time(), connected=False))

    @property
    def is_due(self) -> bool:
        return self._changed or time.monotonic() > self._saved + _REFRESH_SECONDS

    def save(self) -> None:
        """It may be called from another thread. After a failure, the next try is with the next change or refresh."""
        with self._saving:
            self._changed, self._saved, now = False, time.monotonic(), time.time()
            clients = self._clients.copy()
            clients |= {name: replace(contact, seen=now) for name, contact in clients.items() if contact.connected}
            self._home.write_record(FILE, _Record(clients))

    def _note(self, name: str, contact: _Contact) -> None:
        self._clients[name], self._changed = contact, True


def _read(home: ServerHome) -> dict[str, _Contact]:
    """Nothing depends on these notes, so a damaged file stops nothing, and fills again as clients connect."""
    try:
        clients = (home.find_record(FILE, _Record, "Delete it.") or _Record()).clients
        for contact in clients.values():
            _iso(contact.seen), _iso(contact.expires)
    except (InputError, ValueError, OverflowError, OSError):
        return {}
    return clients


def _warning(contact: _Contact, address: str) -> str | None:
    left = timedelta(seconds=contact.expires - time.time())
    if left < timedelta(0):
        return "Its certificate has expired. Send it a new invitation."
    if left < _SOON:
        return f"Its certificate expires in {left.days} days, unless it connects before then."
    if contact.address not in (None, address):
        return f"It has not learnt the new address. Keep {contact.address} reachable until it has connected."
    return None


def _iso(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")
