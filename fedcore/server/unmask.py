"""The server's last step in a secure sum: taking the masks off."""

from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fedcore.trusted.secagg import shamir
from fedcore.trusted.secagg.manifest import Manifest, RoundKeys, commit, mask_transcript, pair_mask, transcript
from fedcore.trusted.secagg.ring import Vector


class UnmaskingFailed(Exception):
    """The shares do not open the sum."""


class WrongShares(UnmaskingFailed):
    """There are enough of them, so a client is at fault."""


def unmask(
    total: Vector,
    manifest: Manifest,
    peers: Mapping[str, RoundKeys],
    maskers: Collection[str],
    survivors: Collection[str],
    revealed: Mapping[str, Mapping[str, bytes]],
) -> None:
    """Removes, in place, the survivors' self masks and their masks with the maskers who never uploaded."""
    require_helpers(manifest, revealed)
    uploaded = set(survivors)
    secrets = dict(_recover(manifest, peers, maskers, uploaded, revealed))
    bound = mask_transcript(manifest, transcript(manifest, peers), maskers)

    def masks() -> Iterator[tuple[bytes, int]]:
        for name, secret in secrets.items():
            if name in uploaded:
                yield secret, -1
                continue
            key = X25519PrivateKey.from_private_bytes(secret)
            # What the absent member would have added cancels what the survivor did add.
            for survivor in manifest.graph.around(name, uploaded):
                yield pair_mask(name, key, survivor, peers[survivor], bound)

    total.add_masks(masks())


def require_helpers(manifest: Manifest, helpers: Collection[str]) -> None:
    if len(helpers) < manifest.threshold:
        raise UnmaskingFailed(f"{len(helpers)} clients helped to unmask, and {manifest.threshold} are needed")


def holders_of(manifest: Manifest, name: str, helpers: Collection[str]) -> list[str]:
    """The helpers who hold a share of this member's secret. Raises `UnmaskingFailed` if they are too few."""
    holders, quorum = manifest.graph.around(name, helpers), manifest.graph.quorum
    if len(holders) < quorum:
        raise UnmaskingFailed(
            f"{len(holders)} of one neighbourhood helped to unmask, and {quorum} are needed (see cohort.dropout)"
        )
    return holders


def _recover(
    manifest: Manifest,
    peers: Mapping[str, RoundKeys],
    maskers: Collection[str],
    survivors: set[str],
    revealed: Mapping[str, Mapping[str, bytes]],
) -> Iterator[tuple[str, bytes]]:
    quorum = manifest.graph.quorum
    suspect = None

    @lru_cache(maxsize=2)
    def weights(holders: tuple[str, ...]) -> list[int]:
        return shamir.lagrange_weights([manifest.points[holder] for holder in holders])

    def is_right(name: str, secret: bytes) -> bool:
        if name in survivors:
            return commit(secret) == peers[name].commitment
        return X25519PrivateKey.from_private_bytes(secret).public_key().public_bytes_raw() == peers[name].mask

    for name in maskers:
        holders = holders_of(manifest, name, revealed)[: quorum + 1]
        # With a holder to spare, leaving out each in turn gets past one whose shares are corrupt.
        likeliest = sorted(holders, key=lambda each: (each == suspect, each), reverse=True)
        for out in likeliest if holders[quorum:] else [None]:
            chosen = tuple(holder for holder in holders if holder != out)
            secret = shamir.combine([revealed[holder][name] for holder in chosen], weights(chosen))
            if is_right(name, secret):
                suspect = suspect if out == holders[-1] else out
                yield name, secret
                break
        else:
            raise WrongShares("a secret's shares did not match its key, so one who dealt or revealed them is at fault")
