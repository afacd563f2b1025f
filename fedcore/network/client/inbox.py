"""What the server has sent and the client has yet to read."""

import threading

from fedcore.network import wire_pb2 as wire
from fedcore.network.frames import Staging

Incoming = wire.Welcome | wire.Offer | wire.Introduction | Staging | tuple[wire.Ending, Staging]

_ROOM = 3


class Inbox:
    """It holds only the latest request, so that a slow client does not work for rounds that have gone by.

    The server awaits one answer from a client at a time, and would ignore that to any earlier request.
    """

    def __init__(self) -> None:
        self._items: list[Incoming | Exception] = []
        self._changed = threading.Condition()
        self._closed = False

    def put(self, item: Incoming | Exception) -> None:
        """Waits for room, so that a server cannot fill the client's disk."""
        with self._changed:
            if isinstance(item, Staging) or (isinstance(item, tuple) and not item[0].waiting):
                self._drop_requests()
            self._changed.wait_for(lambda: self._closed or len(self._items) < _ROOM)
            if not self._closed:
                self._items.append(item)
                self._changed.notify_all()

    def take(self, seconds: float) -> Incoming | Exception | None:
        with self._changed:
            if not self._changed.wait_for(lambda: self._items, seconds):
                return None
            self._changed.notify_all()
            return self._items.pop(0)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _drop_requests(self) -> None:
        for request in [item for item in self._items if isinstance(item, Staging)]:
            request.discard()
            self._items.remove(request)
