"""What the members of a secure sum agree on, and the statements that they sign."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fedcore.api.job import Job, smallest_sum
from fedcore.trusted.secagg import keys
from fedcore.trusted.secagg.fixed_point import FixedPoint
from fedcore.trusted.secagg.graph import Graph, Sparse, sparse_for


def threshold(members: int, colluders: int, smallest: int) -> int:
    """How many members must see a sum through.

    More than two thirds is Bonawitz et al.'s bound for a server that cheats with help. More than half of
    members + colluders means that any two such groups share an honest member, who signs one survivor list only.
    """
    return max(2 * members // 3 + 1, (members + colluders) // 2 + 1, smallest)


def survivors_needed(job: Job, members: int) -> int:
    """The fewest of a sealed cohort over whom a sum may open."""
    is_secure = job.aggregation.method == "secure"
    return threshold(members, job.cohort.colluders, smallest_sum(job)) if is_secure else smallest_sum(job)


def sharers(job: Job, members: int) -> int:
    """The fewest honest clients in any sum that opens, among whom distributed noise is therefore divided."""
    return survivors_needed(job, members) - job.cohort.colluders


def ring_for(job: Job, members: int) -> Sparse | None:
    """The ring of a sealed cohort, if it has one."""
    cohort = job.cohort
    return sparse_for(members, cohort.colluders, cohort.dropout, survivors_needed(job, members), smallest_sum(job))


@dataclass(frozen=True)
class Manifest:
    """Each member builds this for itself, so signatures verify only among those who were told the same."""

    run: bytes
    """A hash of the job and of the run's id."""
    round: int
    attempt: int
    sum: str
    members: tuple[str, ...]
    """Sorted, without repeats."""
    threshold: int
    encoding: FixedPoint
    sent: bytes
    """A hash of all that the server sent to start the work, and of the size of any noise that the members share."""
    sparse: Sparse | None = None
    """With None, every member masks with every other."""
    blocks: tuple[tuple[int, ...], ...] = ()
    """Where a member adds to only some blocks of the vector: which, for each member."""
    fewest_in_block: int = 0

    @cached_property
    def digest(self) -> bytes:
        slots = [
            (slot.name, slot.shape, None if slot.exponent is None else float(slot.exponent), slot.packed)
            for slot in self.encoding.slots
        ]
        encoding = self.encoding.whole, self.encoding.width, slots, self.blocks, self.fewest_in_block
        wider = (self.encoding.full_width,) if self.encoding.span > 1 else ()
        place = self.run, self.round, self.attempt, self.sum
        ring = (self.sparse.neighbours, self.sparse.quorum) if self.sparse else ()
        return keys.digest("manifest", *place, self.members, self.threshold, encoding + wider, self.sent, *ring)

    def contributors(self, names: Iterable[str]) -> Counter[int]:
        """How many of these members add to each block."""
        return Counter(block for name in names if self.blocks for block in self.blocks[self.points[name] - 1])

    def has_thin_block(self, names: Iterable[str]) -> bool:
        """Whether too few of these members share one set of blocks. Sums of blocks could tell those few apart."""
        sets = Counter(self.blocks[self.points[name] - 1] for name in names if self.blocks)
        return any(count < self.fewest_in_block for count in sets.values())

    @cached_property
    def graph(self) -> Graph:
        if self.sparse is None:
            return Graph(self.members, None, self.threshold)
        # Without the run's id, which is random, so that a simulation repeats.
        return Graph.ring(self.members, self.sparse, keys.digest("ring", self.round, self.attempt, self.members))

    @cached_property
    def points(self) -> dict[str, int]:
        """Where each member's shares are evaluated."""
        return {name: point for point, name in enumerate(self.members, 1)}


@dataclass(frozen=True)
class RoundKeys:
    """A member's public keys for one sum."""

    channel: bytes
    """Encrypts the shares sent to this member."""
    mask: bytes
    """Yields its pairwise masks."""
    commitment: bytes
    """A hash of the seed of its self mask, by which the server knows a right reconstruction."""
    signature: bytes

    def is_signed(self, manifest: Manifest, name: str, roster: keys.Roster) -> bool:
        statement = keys_statement(manifest, name, self.channel, self.mask, self.commitment)
        return name in manifest.points and name in roster and keys.verify(roster[name], self.signature, statement)


def keys_statement(manifest: Manifest, name: str, channel: bytes, mask: bytes, commitment: bytes) -> bytes:
    return keys.digest("round keys", manifest.digest, name, channel, mask, commitment)


def transcript(manifest: Manifest, peers: Mapping[str, RoundKeys]) -> bytes:
    """Binds channels, masks and confirmations to the manifest and, where all see the same keys, to their list."""
    if manifest.sparse:
        return manifest.digest
    listed = [(name, peer.channel, peer.mask, peer.commitment) for name, peer in sorted(peers.items())]
    return keys.digest("transcript", manifest.digest, listed)


def mask_transcript(manifest: Manifest, transcript: bytes, maskers: Iterable[str]) -> bytes:
    """On a ring, two masks cancel only if both members were told of the same maskers.

    Otherwise the server could cut the ring, by telling the members on each side that those on the other had left.
    """
    return keys.digest("maskers", transcript, sorted(maskers)) if manifest.sparse else transcript


def survivors_statement(transcript: bytes, maskers: Iterable[str], survivors: Iterable[str]) -> bytes:
    return keys.digest("survivors", transcript, sorted(maskers), sorted(survivors))


def commit(seed: bytes) -> bytes:
    return keys.digest("self mask", seed)


def pair_context(purpose: str, transcript: bytes, name: str, peer: str) -> bytes:
    """Makes a derived key serve one pair only.

    An X25519 public key has other spellings that agree on the same secret. Without the names, a colluder who advertised
    one for an honest member's key could make a third member's two masks cancel, or make it use a nonce twice.
    """
    return keys.digest(purpose, transcript, sorted((name, peer)))


def pair_mask(name: str, own: X25519PrivateKey, peer: str, theirs: RoundKeys, transcript: bytes) -> tuple[bytes, int]:
    """The seed that two members share, and the sign with which `name` applies it. The two signs cancel."""
    return keys.agree(own, theirs.mask, pair_context("mask", transcript, name, peer)), 1 if name < peer else -1
