"""Who is signed in. It is all in memory, so a restart ends every session and changes the link."""

import hashlib
import secrets
import time
from dataclasses import dataclass, field

LIFETIME = 12 * 3600
_MOST = 200


@dataclass
class Session:
    expires: float
    base: str = field(default_factory=lambda: f"/{secrets.token_hex(16)}")
    """The start of each of its addresses. It is a second secret, as browsers send a cookie to every port of a host."""
    notice: str = ""
    """What the last form did, to be shown once."""


class Sessions:
    def __init__(self) -> None:
        self.key = secrets.token_urlsafe(32)
        """The link's secret. It serves again and again, for a second person or a second browser."""
        self._open: dict[bytes, Session] = {}

    def sign_in(self, key: str) -> tuple[str, Session] | None:
        """A new session and its cookie, if the key is right."""
        if not secrets.compare_digest(_hashed(key), _hashed(self.key)):
            return None
        cookie = secrets.token_urlsafe(32)
        self._open[_hashed(cookie)] = session = Session(time.time() + LIFETIME)
        if len(self._open) > _MOST:
            self._open.pop(next(iter(self._open)), None)
        return cookie, session

    def find(self, cookie: str, base: str) -> Session | None:
        session = self._open.get(_hashed(cookie))
        is_open = session and time.time() < session.expires
        return session if session and is_open and _hashed(base) == _hashed(session.base) else None

    def sign_out(self, cookie: str) -> None:
        self._open.pop(_hashed(cookie), None)


def _hashed(secret: str) -> bytes:
    """So that the time a lookup takes says nothing of the secret."""
    return hashlib.sha256(secret.encode(errors="replace")).digest()
