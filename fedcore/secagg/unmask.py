"""The server's last step in a secure sum: taking the masks off."""

from collections.abc import Collection, Mapping

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fedcore.secagg import shamir
from fedcore.secagg.manifest import Manifest, RoundKeys, commit, pair_mask, transcript
from fedcore.secagg.ring import Vector


class UnmaskingFailed(Exception):
    """The shares do not open the sum."""


def unmask(
    total: Vector,
    manifest: Manifest,
    peers: Mapping[str, RoundKeys],
    maskers: Collection[str],
    survivors: Collection[str],
    revealed: Mapping[str, Mapping[str, bytes]],
) -> None:
    """Removes, in place, the survivors' self masks and their masks with the maskers who never uploaded."""
    secrets = _recover(manifest, peers, maskers, set(survivors), revealed)
    bound = transcript(manifest, peers)
    for name, secret in secrets.items():
        if name in survivors:
            total.add_mask(secret, -1)
            continue
        key = X25519PrivateKey.from_private_bytes(secret)
        for survivor in survivors:
            # What the absent member would have added cancels what the survivor did add.
            total.add_mask(*pair_mask(name, key, survivor, peers[survivor], bound))


def _recover(
    manifest: Manifest,
    peers: Mapping[str, RoundKeys],
    maskers: Collection[str],
    survivors: set[str],
    revealed: Mapping[str, Mapping[str, bytes]],
) -> dict[str, bytes]:
    holders = sorted(revealed)
    if len(holders) < manifest.threshold:
        raise UnmaskingFailed(f"{len(holders)} clients helped to unmask, and {manifest.threshold} are needed")

    def is_right(name: str, secret: bytes) -> bool:
        if name in survivors:
            return commit(secret) == peers[name].commitment
        return X25519PrivateKey.from_private_bytes(secret).public_key().public_bytes_raw() == peers[name].mask

    # With a holder to spare, leaving out each in turn gets past one whose shares are corrupt.
    spare = holders[: manifest.threshold + 1]
    choices = [[h for h in spare if h != out] for out in reversed(spare)] if spare[manifest.threshold :] else [spare]
    for chosen in choices:
        weights = shamir.lagrange_weights([manifest.points[holder] for holder in chosen])
        secrets = {name: shamir.combine([revealed[holder][name] for holder in chosen], weights) for name in maskers}
        if all(is_right(name, secret) for name, secret in secrets.items()):
            return secrets
    raise UnmaskingFailed("the shares do not match the keys that the clients advertised")
