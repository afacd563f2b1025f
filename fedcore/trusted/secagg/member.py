"""A client's side of one secure sum: Bonawitz et al. (2017), Figure 4, with its checks against an active adversary.

On a ring, a member's peers are its neighbours. It still hears who masked and who survived in the whole cohort.
"""

from collections.abc import Collection, Mapping

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from fedcore.api.randomness import Entropy
from fedcore.trusted.secagg import keys, shamir
from fedcore.trusted.secagg.manifest import (
    Manifest,
    RoundKeys,
    commit,
    keys_statement,
    mask_transcript,
    pair_context,
    pair_mask,
    survivors_statement,
    transcript,
)
from fedcore.trusted.secagg.ring import Vector

SEALED_BYTES = 2 * shamir.SHARE_BYTES + 16


class Violation(Exception):
    """The server asked for something that an honest one never would."""


class FalseShares(Violation):
    """The sender or the server has spoilt them, and a member cannot tell which."""

    def __init__(self, senders: list[str]) -> None:
        super().__init__(f"the shares from {senders[0]} are not genuine" + ", nor are others" * (len(senders) > 1))
        self.senders = tuple(senders)


class Member:
    """Its steps are `advertise`, `share`, `mask`, `confirm` and `reveal`: each once, in order, none after a failure."""

    def __init__(
        self, name: str, identity: keys.Identity, roster: keys.Roster, manifest: Manifest, entropy: Entropy
    ) -> None:
        self._name, self._identity, self._roster = name, identity, roster
        self._manifest, self._entropy = manifest, entropy
        self._graph = manifest.graph
        self._channel_key = X25519PrivateKey.from_private_bytes(entropy(32))
        self._mask_secret = entropy(32)
        self._mask_key = X25519PrivateKey.from_private_bytes(self._mask_secret)
        self._self_seed = entropy(32)
        self._next = "advertise"

    def advertise(self) -> RoundKeys:
        self._begin("advertise")
        channel, mask = (key.public_key().public_bytes_raw() for key in (self._channel_key, self._mask_key))
        commitment = commit(self._self_seed)
        signature = self._identity.sign(keys_statement(self._manifest, self._name, channel, mask, commitment))
        self._own = RoundKeys(channel, mask, commitment, signature)
        self._next = "share"
        return self._own

    def share(self, peers: Mapping[str, RoundKeys]) -> dict[str, bytes]:
        """Shares of this member's two secrets, encrypted for each peer."""
        self._begin("share")
        self._require_quorum(peers, set(self._graph.around(self._name, self._manifest.points)), "advertised keys")
        if peers[self._name] != self._own:
            raise Violation("this client's own keys were swapped")
        for name, peer in peers.items():
            if name != self._name and not peer.is_signed(self._manifest, name, self._roster):
                raise Violation(
                    f"{name}'s keys are not signed for the model, members and encoding that this client got"
                )
        if len({key for peer in peers.values() for key in (peer.channel, peer.mask)}) != 2 * len(peers):
            raise Violation("two round keys are the same")
        self._peers = dict(peers)
        self._transcript = transcript(self._manifest, peers)
        self._channels = {name: self._channel(name) for name in peers if name != self._name}

        points = [self._manifest.points[name] for name in peers]
        of_mask, of_self = (
            shamir.split(secret, self._graph.quorum, points, self._entropy)
            for secret in (self._mask_secret, self._self_seed)
        )
        plain = {name: first + second for name, first, second in zip(peers, of_mask, of_self, strict=True)}
        self._held = {self._name: plain[self._name]}
        self._next = "mask"
        return {name: aead.encrypt(self._nonce(self._name), plain[name], None) for name, aead in self._channels.items()}

    def mask(self, inbox: Mapping[str, bytes], vector: Vector, absent: Collection[str] = ()) -> None:
        """Hides `vector`, in place, behind a self mask and a mask for each peer who sent shares.

        On a ring, `absent` are all the members who sent none.
        """
        self._begin("mask")
        if self._name in inbox:
            raise Violation("shares claim to come from this client itself")
        self._maskers = senders = {*inbox, self._name}
        self._require_quorum(senders, self._peers, "sent shares")
        if self._manifest.sparse:
            self._maskers = self._manifest.points.keys() - absent
            if senders != set(self._graph.around(self._name, self._maskers)):
                raise Violation("the shares are not from just those neighbours who are said to have sent some")
        bound = mask_transcript(self._manifest, self._transcript, self._maskers)
        masks, false = [(self._self_seed, 1)], []
        for name, sealed in inbox.items():
            try:
                self._held[name] = self._channels[name].decrypt(self._nonce(name), sealed, None)
                masks.append(pair_mask(self._name, self._mask_key, name, self._peers[name], bound))
            except (InvalidTag, ValueError):
                false.append(name)
        if false:
            raise FalseShares(false)
        vector.add_masks(masks)
        self._next = "confirm"

    @property
    def maskers(self) -> tuple[str, ...]:
        """After `mask`: all the members who may have uploaded."""
        return tuple(sorted(self._maskers))

    def confirm(self, survivors: Collection[str]) -> bytes:
        """Signs the list of those whose uploads are in the sum."""
        self._begin("confirm")
        self._survivors = set(survivors)
        self._require_quorum(self._survivors, self._maskers, "uploaded", self._manifest.threshold)
        if (fewest := self._graph.thinnest(self._survivors)) < self._graph.quorum:
            raise Violation(f"only {fewest} of one neighbourhood uploaded, and the quorum is {self._graph.quorum}")
        if self._manifest.has_thin_block(self._survivors):
            raise Violation(f"a set of blocks would be summed over fewer than {self._manifest.fewest_in_block} clients")
        self._statement = survivors_statement(self._transcript, self._maskers, self._survivors)
        self._next = "reveal"
        self._signature = self._identity.sign(self._statement)
        return self._signature

    def reveal(self, confirmations: Mapping[str, bytes]) -> dict[str, bytes]:
        """One share for each peer: of its self mask if it survived, and otherwise of its pairwise masks.

        The server has no say in which; it follows from the one list that this member signed.
        """
        self._begin("reveal")
        witnesses = set(self._graph.witnesses(self._survivors))
        own = self._manifest.sparse is None
        self._require_quorum(confirmations, witnesses, "confirmed the survivors", own=own)
        for name, signature in confirmations.items():
            if (name, signature) != (self._name, self._signature) and not keys.verify(
                self._roster[name], signature, self._statement
            ):
                raise Violation(f"{name} did not confirm the survivors that this client was shown")
        size = shamir.SHARE_BYTES
        return {name: both[size:] if name in self._survivors else both[:size] for name, both in self._held.items()}

    def _begin(self, step: str) -> None:
        expected, self._next = self._next, ""
        if step != expected:
            raise Violation(f"the step {step} came out of turn")

    def _require_quorum(
        self, names: Collection[str], among: Collection[str], did: str, needed: int = 0, own: bool = True
    ) -> None:
        if (own and self._name not in names) or any(name not in among for name in names):
            raise Violation(f"the list of those who {did} leaves out this client or adds an outsider")
        needed = max(needed, self._graph.quorum)
        if len(names) < needed:
            raise Violation(f"only {len(names)} {did}, and the threshold is {needed}")

    def _channel(self, peer: str) -> AESGCM:
        context = pair_context("channel", self._transcript, self._name, peer)
        try:
            return AESGCM(keys.agree(self._channel_key, self._peers[peer].channel, context))
        except ValueError:
            raise Violation(f"{peer}'s channel key is unusable") from None

    def _nonce(self, sender: str) -> bytes:
        # A channel key carries one message each way. Naming the sender also stops a message from being reflected.
        return self._manifest.points[sender].to_bytes(12)
