"""What peers of two releases must work out alike, on fixed inputs. It is all exact, so every machine agrees."""

import numpy as np
import torch
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fedcore.api.randomness import derive_seed
from fedcore.trusted import messages as m
from fedcore.trusted.offers import run_id
from fedcore.trusted.secagg import manifest, ring
from fedcore.trusted.secagg.fixed_point import FixedPoint, Slot


def known_answers():
    tag = m.Tag(run_id('name = "job"\n', b"nonce"), 1, 2, "update")
    invite = m.Invite(tag, {"w": torch.arange(3.0)}, {"c": {"w": torch.ones(3)}}, b"frozen", {"a": 1})
    sent = m.hash_sent(invite, m.hash_inputs(invite))
    signed = manifest.Manifest(tag.run, 1, 2, "update", ("a", "b"), 2, FixedPoint((Slot("w", (3,), 0.5),), 2), sent)
    own, other = (X25519PrivateKey.from_private_bytes(bytes([byte]) * 32) for byte in (1, 2))
    theirs = manifest.RoundKeys(b"channel", other.public_key().public_bytes_raw(), manifest.commit(b"seed"), b"")
    transcript = manifest.transcript(signed, {"b": theirs})
    vector = ring.Vector(np.zeros(4, np.uint32), 4)
    vector.add_masks([manifest.pair_mask("a", own, "b", theirs, transcript)])
    answers = {
        "run id": tag.run,
        "invitation": sent,
        "manifest": signed.digest,
        "round keys": manifest.keys_statement(signed, "b", theirs.channel, theirs.mask, theirs.commitment),
        "survivors": manifest.survivors_statement(transcript, "ab", "a"),
        "mask": vector.words().astype("<u4").tobytes(),
        "seed": derive_seed(1, "split", "a").to_bytes(8),
    }
    return {f"known answer: {name}": answer[:8].hex() for name, answer in answers.items()}
