"""Whether this machine can listen at an address, and whether anyone else could then reach it."""

import errno
import os
import socket
from typing import Any

from fedcore.network import channels
from fedcore.tls.certificates import ip_of


def obstacle(bind: str) -> OSError | None:
    """gRPC gives no reason when it cannot listen, and is content with just one of a name's addresses."""
    found = None
    try:
        places = _places(bind)
    except OSError as error:
        return error
    for family, *_, place in places:
        try:
            socket.create_server(place, family=family).close()
        except OSError as error:
            found = OSError(error.errno, os.strerror(error.errno or 0))
            if error.errno == errno.EADDRINUSE:
                break
    return found


def is_own_name(bind: str) -> bool:
    return channels.host_of(bind).lower().partition(".")[0] == socket.gethostname().lower().partition(".")[0]


def out_of_reach(bind: str) -> str | None:
    """A warning, if a name that is not meant for loopback has no other address here, as a machine's own may."""
    host, port = channels.host_of(bind, "bind"), bind.rpartition(":")[2]
    try:
        if ip_of(host) or channels.is_loopback(host):
            return None
        if not all(channels.is_loopback(place[0]) for *_, place in _places(bind)):
            return None
    except OSError:
        return None
    return (
        f'On this machine "{host}" means loopback alone, so NO OTHER MACHINE can reach a server that listens there. '
        f'To let them, set "bind" to "0.0.0.0:{port}" in server.json, and start the server again.'
    )


def _places(bind: str) -> list[Any]:
    return socket.getaddrinfo(channels.host_of(bind, "bind"), bind.rpartition(":")[2], type=socket.SOCK_STREAM)
