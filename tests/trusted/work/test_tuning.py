"""An app's shares of the clip, and the server's tuning, which together must never raise what a unit adds."""

import math

import pytest
import torch

from fedcore import simulate
from fedcore.api import InputError, Tuning
from fedcore.api.tuning import as_shared, split_tuning
from fedcore.codecs import codec
from fedcore.trusted.messages import Invite, Tag, hash_inputs
from tests.support.toy import toy_job
from tests.support.worker import ONE_FULL_STEP, Rig, app_with, delta_of, examples_of, flat, toy_examples

CLIP = 0.3


def rig_with(share):
    app = app_with(clip_shares=lambda self, outputs, targets: torch.full((len(targets),), share))
    return Rig(app, privacy={"clip": CLIP}, train=ONE_FULL_STEP)


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize(
    ("share", "slack", "part"),
    [(0.2, 1, 0.2), (0.2, 3, 0.6), (0.2, 1e300, 1), (7.0, 1, 1), (math.inf, 1, 1), (-5.0, 1, 0), (math.nan, 1, 0)],
)
def test_a_unit_adds_its_share_of_the_clip_and_never_more_than_the_whole(share, slack, part, rows):
    unit = examples_of(torch.ones(rows, 4), torch.full((rows,), 1e4), ["one"] * rows if rows > 1 else None)
    added = flat(rig_with(share).before_noise(unit, tuning=Tuning(boost=1e6, slack=slack)))
    assert float(added.norm()) == pytest.approx(part * CLIP, abs=1e-6)


def test_a_boost_multiplies_the_noise_with_the_gradient():
    plain, boosted = (
        delta_of(rig_with(1.0).perform(toy_examples(20), count=20.0, tuning=Tuning(boost=boost))) for boost in (1, 4)
    )
    # In the first of three rounds, it has fallen a third of the way to 1.
    torch.testing.assert_close(boosted, 3 * plain, atol=1e-5, rtol=1e-4)


def test_shares_that_depend_on_other_examples_are_refused(tmp_path):
    app = app_with(clip_shares=lambda self, outputs, targets: (outputs[:, 0] - outputs.mean()).mul(9).sigmoid())
    with pytest.raises(InputError, match=r"clip_shares.*depends on the other examples"):
        simulate(toy_job(tmp_path, app=app, privacy={}))


def test_a_retry_cannot_change_the_tuning_and_a_client_reads_no_impossible_one():
    def invite(tuning):
        return Invite(Tag(b"", 1, 1, "update"), {}, as_shared(tuning), b"", {})

    assert len({hash_inputs(invite(each)) for each in (None, Tuning(), Tuning(boost=2.0), Tuning(slack=2.0))}) == 4
    object.__setattr__(forged := Tuning(), "slack", math.nan)
    assert split_tuning(codec.decode(codec.encode(invite(Tuning())), Invite).shared) == (Tuning(), {})
    assert rig_with(1.0).perform(toy_examples(20), count=20.0, tuning=forged).failure == "error"
