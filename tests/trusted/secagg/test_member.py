from dataclasses import replace

import numpy as np
import pytest
import torch

from fedcore.trusted.secagg import shamir
from fedcore.trusted.secagg.fixed_point import FixedPoint, Slot
from fedcore.trusted.secagg.manifest import Manifest, keys_statement, threshold
from fedcore.trusted.secagg.member import Member, Violation
from tests.support.rig import enrol, entropy_from

IDENTITIES, ROSTER = enrol(3)
GRID = FixedPoint((Slot("x", (8,), 0),), 3)
MANIFEST = Manifest(b"run", 1, 1, "update", tuple(ROSTER), 3, GRID, b"sent")


def advertised():
    members = {name: Member(name, IDENTITIES[name], ROSTER, MANIFEST, entropy_from(name)) for name in ROSTER}
    return members, {name: member.advertise() for name, member in members.items()}


def with_colluder(peers, **chosen):
    """c0 signs whichever keys the server likes."""
    own = replace(peers["c0"], **chosen)
    signature = IDENTITIES["c0"].sign(keys_statement(MANIFEST, "c0", own.channel, own.mask, own.commitment))
    return peers | {"c0": replace(own, signature=signature)}


def respell(key):
    """X25519 ignores a public key's top bit (RFC 7748, section 5)."""
    return key[:-1] + bytes([key[-1] ^ 0x80])


@pytest.mark.parametrize(
    ("members", "colluders", "smallest", "expected"),
    [(3, 1, 3, 3), (4, 1, 3, 3), (9, 1, 3, 7), (49, 1, 3, 33), (9, 5, 7, 8), (10, 1, 9, 9)],
)
def test_the_threshold_is_the_largest_of_its_three_bounds(members, colluders, smallest, expected):
    assert threshold(members, colluders, smallest) == expected


def test_any_two_quorums_share_an_honest_member():
    for members in range(2, 60):
        for colluders in range(members - 1):
            needed = threshold(members, colluders, colluders + 2)
            assert 2 * needed - members > colluders
            assert 2 * members < 3 * needed <= 3 * members


def test_a_colluder_who_respells_an_honest_mask_key_cannot_cancel_a_third_members_masks():
    members, peers = advertised()
    peers = with_colluder(peers, mask=respell(peers["c2"].mask))
    members["c0"]._own = peers["c0"]
    shares = {name: member.share(peers) for name, member in members.items()}
    secret = {"x": torch.arange(8.0)}
    vectors = {name: GRID.encode(secret, 1) for name in members}
    for name, member in members.items():
        member.mask({sender: sent[name] for sender, sent in shares.items() if sender != name}, vectors[name])
    confirmations = {name: member.confirm(ROSTER) for name, member in members.items()}
    revealed = [member.reveal(confirmations)["c1"] for member in members.values()]

    # c1 sorts between the two, so it adds one mask and subtracts the other.
    vectors["c1"].add_masks([(shamir.combine(revealed, shamir.lagrange_weights([1, 2, 3])), -1)])
    assert not (vectors["c1"].words() == GRID.encode(secret, 1).words()).any()


def test_a_colluder_who_respells_an_honest_channel_key_gets_no_keystream_used_twice():
    members, peers = advertised()
    peers = with_colluder(peers, channel=respell(peers["c2"].channel))
    members["c0"]._own = peers["c0"]
    shares = {name: member.share(peers) for name, member in members.items()}
    # Were c1's key for c0 its key for c2, what it sealed for c0 would open for c2.
    with pytest.raises(Violation, match="from c1 are not genuine"):
        members["c2"].mask({"c1": shares["c1"]["c0"], "c0": shares["c0"]["c2"]}, GRID.zeros())


@pytest.mark.parametrize(("key", "problem"), [("copied", "are the same"), ("low order", "unusable")])
def test_a_colluders_copied_or_low_order_key_is_refused(key, problem):
    members, peers = advertised()
    with pytest.raises(Violation, match=problem):
        members["c1"].share(with_colluder(peers, channel=peers["c2"].channel if key == "copied" else bytes(32)))


def test_a_member_takes_no_step_after_a_refusal():
    members, peers = advertised()
    with pytest.raises(Violation):
        members["c1"].share({"c1": peers["c1"]})
    with pytest.raises(Violation, match="out of turn"):
        members["c1"].share(peers)


def test_the_self_mask_hides_an_upload_even_when_the_pairwise_masks_cancel():
    members, peers = advertised()
    shares, total = {name: member.share(peers) for name, member in members.items()}, GRID.zeros()
    for name, member in members.items():
        member.mask({sender: sent[name] for sender, sent in shares.items() if sender != name}, total)
    assert np.all(total.words())


@pytest.mark.parametrize(
    "change",
    [
        {"run": b"other"},
        {"round": 2},
        {"attempt": 2},
        {"sum": "scale"},
        {"members": (*ROSTER, "c3")},
        {"threshold": 2},
        {"encoding": FixedPoint((Slot("x", (8,), 1),), 3)},
        {"sent": b"other"},
    ],
    ids=lambda change: next(iter(change)),
)
def test_round_keys_are_signed_for_one_manifest_only(change):
    keys = advertised()[1]["c0"]
    assert keys.is_signed(MANIFEST, "c0", ROSTER)
    assert not keys.is_signed(replace(MANIFEST, **change), "c0", ROSTER)
