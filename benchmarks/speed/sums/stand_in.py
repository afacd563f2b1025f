"""A client that speaks the real protocol over gRPC, but trains nothing and keeps nothing on disk."""

import os
import queue
import threading

import numpy as np
import torch

from fedcore.engine import messages as m
from fedcore.engine.codec import Encoded
from fedcore.engine.plan import Plan
from fedcore.engine.state import Outcome
from fedcore.network import channels, frames
from fedcore.network import wire_pb2 as wire
from fedcore.network.client.home import ClientHome
from fedcore.secagg.member import Member

PATIENCE = 1800


class StandIns:
    """They share one update, and read the model that they are sent only once between them."""

    def __init__(self, plan: Plan, update: Outcome, address: str, count: int, at_end) -> None:
        """`at_end` is called when all have the last model, before the server can exit."""
        self._plan, self._update, self._address = plan, update, address
        self._invitations: dict[bytes, tuple[m.Tag, bytes] | None] = {}
        self._together, self._finished = threading.Barrier(count), threading.Barrier(count, at_end)
        self._computing = threading.Lock()

    def attend(self, name: str, home: ClientHome) -> None:
        outbox = queue.Queue()
        try:
            with channels.dial(self._address, "127.0.0.1", home.credentials()) as channel:
                session = channel.stream_stream(
                    f"/{frames.SERVICE}/Session", wire.Frame.SerializeToString, wire.Frame.FromString
                )
                said = (frame for each in iter(outbox.get, None) for frame in each)
                call = session(said, timeout=PATIENCE, wait_for_ready=True)
                self._converse(name, home, call, outbox.put)
                outbox.put(None)
                for _ in call:
                    pass
        except BaseException:
            self._together.abort()
            self._finished.abort()
            outbox.put(None)
            raise

    def _converse(self, name: str, home: ClientHome, call, say) -> None:
        say([wire.Frame(hello=wire.Hello(protocol=frames.PROTOCOL, name=name))])
        offer = next(frame.offer for frame in call if frame.HasField("offer"))
        say([wire.Frame(decision=wire.Decision(run=offer.run, answer=wire.Decision.ACCEPTED))])
        while (frame := next(call)).HasField("parcel"):
            head = b"".join(_chunks(call, frame.parcel.head_size))
            if frame.parcel.tensors_size:
                tag, sent = self._read_invitation(head, _chunks(call, frame.parcel.tensors_size))
                say(frames.parcel(m.encode(m.Ready(tag))))
                continue
            match request := m.decode_request(Encoded(head, b"")):
                case m.Seal():
                    manifest = self._plan.manifest(request, sent)
                    member = Member(name, home.identity(), dict(offer.roster), manifest, os.urandom)
                    reply = m.encode(m.Keys(request.tag, member.advertise()))
                case m.Peers():
                    reply = m.encode(m.Shares(request.tag, member.share(request.keys)))
                case m.Inbox():
                    reply = self._upload(request, member, manifest.grid)
                    # All at once, which is the worst case for the server.
                    self._together.wait(PATIENCE)
                case m.Survivors():
                    reply = m.encode(m.Confirmation(request.tag, member.confirm(request.names)))
                case m.Unmask():
                    reply = m.encode(m.Reveal(request.tag, member.reveal(request.confirmations)))
            say(frames.parcel(reply, len(offer.roster)))
        if not frame.ending.completed:
            raise RuntimeError(frame.ending.summary)
        for _ in _chunks(call, frame.ending.model_size):
            pass
        self._finished.wait(PATIENCE)
        say([wire.Frame(receipt=wire.Receipt(run=offer.run))])

    def _read_invitation(self, head: bytes, chunks) -> tuple[m.Tag, bytes]:
        with self._computing:
            is_first = head not in self._invitations
            self._invitations.setdefault(head, None)
        if is_first:
            invite = m.decode_request(Encoded(head, b"".join(chunks)))
            self._invitations[head] = invite.tag, m.hash_sent(invite, m.hash_inputs(invite))
        for _ in chunks:
            pass
        self._together.wait(PATIENCE)
        return self._invitations[head]

    def _upload(self, inbox: m.Inbox, member: Member, grid) -> Encoded:
        values, weight = self._update.values, self._update.weight
        with self._computing:
            if inbox.tag.sum == "scale":
                peaks = self._plan.updates.layout.magnitudes(values)
                values, weight = {name: weight * peak for name, peak in peaks.items()}, 1.0
            vector = grid.encode(values, weight)
            member.mask(inbox.shares, vector, inbox.absent)
            return m.encode(m.Upload(inbox.tag, torch.from_numpy(vector.words().view(np.int32))))


def _chunks(call, size: int):
    while size:
        chunk = next(call).chunk
        size -= len(chunk)
        yield chunk
