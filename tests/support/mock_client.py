"""A client that sends whatever frames a test gives it."""

import queue

import grpc
import pytest

from fedcore.codecs.codec import Encoded
from fedcore.network import channels, frames
from fedcore.network import wire_pb2 as wire
from fedcore.trusted import messages as m
from tests.support.deployment import PATIENCE


def hello(name, protocol=frames.PROTOCOL):
    return wire.Frame(hello=wire.Hello(protocol=protocol, name=name))


class MockClient:
    """With `greet`, it says Hello and waits for the Welcome."""

    def __init__(self, federation, name, *, credentials=None, address=None, greet=True, **dialling):
        credentials = credentials or federation.client(name).credentials()
        self.channel = channels.dial(address or federation.address, "127.0.0.1", credentials, **dialling)
        self._outbox = queue.Queue()
        session = self.channel.stream_stream(f"/{frames.SERVICE}/Session", None, wire.Frame.FromString)
        self._call = session(iter(self._outbox.get, None), timeout=PATIENCE)
        if greet:
            self.say(hello(name))
            self.expect("welcome")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._outbox.put(None)
        self.channel.close()

    def say(self, *items):
        """Frames, or raw bytes."""
        for item in items:
            self._outbox.put(item if isinstance(item, bytes) else item.SerializeToString())

    def expect(self, kind):
        frame = next(self._call)
        assert frame.WhichOneof("kind") == kind
        return getattr(frame, kind)

    def decide(self, answer=wire.Decision.ACCEPTED, reason=""):
        run = self.expect("offer").run
        self.say(wire.Frame(decision=wire.Decision(run=run, answer=answer, reason=reason)))

    def parcel(self):
        parcel, body = self.expect("parcel"), b""
        while len(body) < parcel.head_size + parcel.tensors_size:
            body += self.expect("chunk")
        return Encoded(body[: parcel.head_size], body[parcel.head_size :])

    def request(self):
        return m.decode_request(self.parcel())

    def reply(self, reply):
        self.say(*frames.parcel(m.encode(reply)))

    def refusal(self):
        """The status and the words with which the server hangs up."""
        with pytest.raises(grpc.RpcError) as caught:
            list(self._call)
        return caught.value.code(), caught.value.details()
