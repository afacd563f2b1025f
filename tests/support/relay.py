"""A TCP relay between two loopback ports. It can cut or stall its connections, and can act as an HTTP proxy."""

import math
import socket
import threading
from contextlib import suppress


class Relay:
    """It only ever dials `port` on loopback, whatever a CONNECT asks for."""

    def __init__(self, port, *, proxy=False):
        self.connections = self.bytes_up = self.cuts = 0
        self.asked = []
        """The request line of each CONNECT."""
        self.cut_at = math.inf
        """Once this many bytes have gone up, the connection is cut, once."""
        self.stalled = False
        """While this is set, bytes vanish both ways and nothing is closed."""
        self._port, self._proxy, self._sockets = port, proxy, []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"

    def __enter__(self):
        self._acceptor = _start(self._accept)
        return self

    def __exit__(self, *_):
        _close(self._listener)
        self._acceptor.join()
        _close(*self._sockets)

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                self.connections += 1
                self._sockets.append(near)
                _start(self._serve, near)

    def _serve(self, near):
        try:
            if self._proxy:
                with near.makefile("rb", buffering=0) as lines:
                    self.asked.append(lines.readline().decode().strip())
                    while lines.readline().strip():
                        pass
            self._sockets.append(far := socket.create_connection(("127.0.0.1", self._port)))
            if self._proxy:
                near.sendall(b"HTTP/1.1 200 Connection established\r\n\r\n")
        except OSError:
            return _close(near)
        _start(self._pump, far, near, False)
        return self._pump(near, far, True)

    def _pump(self, source, sink, up):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                if self.stalled:
                    continue
                self.bytes_up += up * len(data)
                if up and self.bytes_up >= self.cut_at:
                    self.cut_at, self.cuts = math.inf, self.cuts + 1
                    break
                sink.sendall(data)
        if not self.stalled:
            _close(source, sink)


def _start(work, *arguments):
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread


def _close(*sockets):
    for each in sockets:
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
        each.close()
