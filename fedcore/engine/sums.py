"""The server's side of one sum, secure or plain."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import torch

from fedcore.aggregation import robust
from fedcore.api.sections import Aggregation
from fedcore.engine import messages as m
from fedcore.engine.exchange import Ask, Script
from fedcore.engine.state import MaskedSum
from fedcore.secagg import keys
from fedcore.secagg.graph import Graph
from fedcore.secagg.grid import Sum
from fedcore.secagg.manifest import Manifest, survivors_statement, transcript
from fedcore.secagg.member import SEALED_BYTES
from fedcore.secagg.ring import Vector
from fedcore.secagg.shamir import SHARE_BYTES
from fedcore.secagg.unmask import unmask

R = TypeVar("R", bound=m.Reply)


class FellShort(Exception):
    """Too few clients are left, and nothing has been opened, so the sum may be tried again."""


class Garbled(Exception):
    """The sum is open, but is not one of honest uploads."""


@dataclass(frozen=True)
class Opened:
    total: Sum
    survivors: tuple[str, ...]
    """The clients in it."""
    present: tuple[str, ...]
    """Those of them who stayed to the end."""
    members: int
    """The size of the sealed cohort."""
    blocks: Mapping[int, int] = field(default_factory=dict)
    """How many added to each block."""


class Sums:
    """Scripts for the stages of a sum. `missing` gathers why each client fell out, for the caller to report."""

    def __init__(self, roster: keys.Roster) -> None:
        self._roster = roster
        self.missing: dict[str, str] = {}
        self.asked_to_upload: set[str] = set()

    def ask(
        self,
        requests: Mapping[str, m.Request],
        reply: type[R],
        needed: int,
        valid: Callable[[str, R], bool],
        seconds: float | None = None,
    ) -> Script[dict[str, R]]:
        """The valid replies, by name, so that the order of arrival shows nowhere."""
        replies = {}

        def accept(name: str, given: R) -> bool:
            if good := valid(name, given):
                replies[name] = given
            return good

        return {name: replies[name] for name in (yield from self._ask(Ask(requests, reply, accept, seconds), needed))}

    def plain(self, seal: m.Seal, manifest: Manifest) -> Script[Opened]:
        total, survivors = yield from self._uploads(dict.fromkeys(seal.members, seal), manifest)
        return _decode(total, manifest, survivors, survivors)

    def robust(self, seal: m.Seal, manifest: Manifest, options: Aggregation) -> Script[Opened]:
        uploads = yield from self.ask(
            dict.fromkeys(seal.members, seal),
            m.Upload,
            manifest.threshold,
            lambda _, upload: robust.is_usable(upload.words, manifest.grid),
        )
        total = robust.combine([upload.words for upload in uploads.values()], manifest.grid, options)
        return Opened(total, tuple(uploads), tuple(uploads), len(seal.members))

    def mask(self, seal: m.Seal, manifest: Manifest) -> Script[MaskedSum]:
        """Everything up to the survivors' confirmation."""
        tag, needed, graph = seal.tag, manifest.threshold, manifest.graph

        def keys_are_good(name: str, reply: m.Keys) -> bool:
            offered = reply.keys
            usable = (
                offered.channel != offered.mask and keys.is_usable(offered.channel) and keys.is_usable(offered.mask)
            )
            return usable and len(offered.commitment) == 32 and offered.is_signed(manifest, name, self._roster)

        advertised = yield from self.ask(dict.fromkeys(seal.members, seal), m.Keys, needed, keys_are_good)
        require_quorums(graph, advertised)
        peers = {name: reply.keys for name, reply in advertised.items()}

        # One object for all where it can be, which a driver then encodes once.
        lists = dict.fromkeys(peers, m.Peers(tag, peers))
        if manifest.sparse:
            lists = {name: m.Peers(tag, {peer: peers[peer] for peer in graph.around(name, peers)}) for name in peers}
        maskers = yield from self.ask(
            lists,
            m.Shares,
            needed,
            lambda name, reply: _has_shares(reply.shares, lists[name].keys.keys() - {name}, SEALED_BYTES),
        )
        require_quorums(graph, maskers)

        absent = tuple(name for name in seal.members if name not in maskers) if manifest.sparse else ()

        def inbox(name: str) -> m.Inbox:
            senders = (peer for peer in graph.around(name, maskers) if peer != name)
            return m.Inbox(tag, {sender: maskers[sender].shares[name] for sender in senders}, absent)

        total, survivors = yield from self._uploads({name: inbox(name) for name in maskers}, manifest)
        require_quorums(graph, survivors)

        statement = survivors_statement(transcript(manifest, peers), maskers, survivors)
        confirmed = yield from self.ask(
            dict.fromkeys(survivors, m.Survivors(tag, survivors)),
            m.Confirmation,
            needed,
            lambda name, reply: keys.verify(self._roster[name], reply.signature, statement),
        )
        require_quorums(graph, confirmed)
        signatures = {name: reply.signature for name, reply in confirmed.items()}
        return MaskedSum(manifest, m.as_tensor(total.words()), peers, tuple(maskers), survivors, signatures)

    def open(self, masked: MaskedSum) -> Script[Opened]:
        """Raises `UnmaskingFailed`, after which there is no second try."""
        manifest, graph, maskers = masked.manifest, masked.manifest.graph, set(masked.maskers)
        name: Any = manifest.sum
        witnessed = {witness: masked.confirmations[witness] for witness in graph.witnesses(masked.confirmations)}
        request = m.Unmask(m.Tag(manifest.run, manifest.round, manifest.attempt, name), witnessed)
        revealed = yield from self.ask(
            dict.fromkeys(masked.confirmations, request),
            m.Reveal,
            0,
            lambda holder, reply: _has_shares(reply.shares, set(graph.around(holder, maskers)), SHARE_BYTES),
        )
        total = manifest.grid.vector(masked.words.numpy().view(np.uint32).copy())
        shares = {holder: reply.shares for holder, reply in revealed.items()}
        unmask(total, manifest, masked.peers, masked.maskers, masked.survivors, shares)
        return _decode(total, manifest, masked.survivors, tuple(revealed))

    def _uploads(self, requests: Mapping[str, m.Request], manifest: Manifest) -> Script[tuple[Vector, tuple[str, ...]]]:
        """Adds each upload as it comes and keeps none, so memory does not grow with the cohort."""
        grid, total = manifest.grid, manifest.grid.zeros()
        shape = (grid.packed_length,)
        self.asked_to_upload.update(requests)

        def add(_: str, upload: m.Upload) -> bool:
            if whole := upload.words.dtype == torch.int32 and upload.words.shape == shape:
                total.add(grid.unpack(upload.words.numpy().view(np.uint32)))
            return whole

        survivors = yield from self._ask(Ask(requests, m.Upload, add), manifest.threshold)
        if manifest.has_thin_block(survivors):
            raise FellShort(f"each set of blocks needs {manifest.fewest_in_block} clients, and one kept fewer")
        return total, survivors

    def _ask(self, ask: Ask, needed: int) -> Script[tuple[str, ...]]:
        yield ask
        self.missing |= ask.missing
        answered = tuple(sorted(ask.requests.keys() - ask.missing.keys()))
        require(needed, answered)
        return answered


def require(needed: int, present: Collection[str]) -> None:
    if len(present) < needed:
        raise FellShort(f"{needed} clients are needed, and {len(present)} remained")


def require_quorums(graph: Graph, present: Collection[str]) -> None:
    if (fewest := graph.thinnest(present)) < graph.quorum:
        raise FellShort(f"each neighbourhood needs {graph.quorum} clients, and one kept {fewest} (see cohort.dropout)")


def _decode(total: Vector, manifest: Manifest, survivors: tuple[str, ...], present: tuple[str, ...]) -> Opened:
    opened = manifest.grid.decode(total.words())
    # A mask that did not cancel leaves 64 or more random bits in this count.
    if not 0 <= opened.saturated <= len(survivors):
        raise Garbled("a client's upload was garbled")
    return Opened(opened, survivors, present, len(manifest.members), manifest.contributors(survivors))


def _has_shares(shares: Mapping[str, bytes], names: set[str], size: int) -> bool:
    return shares.keys() == names and all(len(share) == size for share in shares.values())
