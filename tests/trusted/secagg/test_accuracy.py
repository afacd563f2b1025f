"""Sums of large cohorts against float64. Like members are added by multiplying one upload, which is quick."""

import numpy as np
import pytest
import torch

from fedcore.trusted.secagg.layout import Layout
from fedcore.trusted.secagg.roster import LARGEST_ROSTER

SIZES = [3, 256, 257, 1000, 3000, 10_000, LARGEST_ROSTER, 1_000_000, 2**24]
SCALED = Layout(wide={"loss": ()}, scaled={"x": (2000,)})


def normal(seed):
    return torch.from_numpy(np.random.default_rng(seed).normal(size=2000))


def summed(layout, groups):
    """Each group is a number of members, their weight and their values. Gives the opened sum, and the exact one."""
    members = sum(count for count, _, _ in groups)
    bound = sum(count * weight * float(values.abs().max()) for count, weight, values in groups)
    encoding = layout.encoding(members, layout.exponents(dict.fromkeys(layout.scaled, bound), members))
    total = encoding.zeros()
    for count, weight, values in groups:
        named = {slot.name: values if slot.shape else torch.tensor(1.0) for slot in encoding.slots}
        upload = encoding.pack(encoding.encode(named, weight, reserved=True).words())
        assert len(upload) == encoding.packed_length <= layout.words(members) + 32
        words = encoding.unpack(upload)
        for digit in range(count.bit_length()):
            if count >> digit & 1:
                total.add(words)
            doubled = encoding.vector(words.copy())
            doubled.add(words)
            words = doubled.words()
    opened = encoding.decode(total.words())
    assert (opened.saturated, opened.weight) == (0, sum(count * weight for count, weight, _ in groups))
    return opened.values, sum(count * weight * values for count, weight, values in groups), bound


@pytest.mark.parametrize("members", SIZES)
@pytest.mark.parametrize("heavy", [50, 10**4, 10**9])
def test_the_sum_is_within_a_thousandth_for_like_clients_and_with_a_heavy_one(members, heavy):
    values, exact, bound = summed(SCALED, [(members - 1, 50, normal(0)), (1, heavy, normal(1))])
    assert (values["x"] - exact).norm() < 2e-4 * exact.norm()
    assert (values["x"] - exact).abs().max() <= 2**-14 * bound * 1.001


def test_ten_thousand_clients_that_differ_a_little_give_their_mean():
    shared = normal(0)
    values, exact, _ = summed(SCALED, [(10, 50, shared + 0.01 * normal(seed)) for seed in range(1000)])
    assert (values["x"] - exact).norm() < 1e-5 * exact.norm()


@pytest.mark.parametrize("members", SIZES)
@pytest.mark.parametrize("bits", [2, 8, 16])
@pytest.mark.parametrize("heavy", [1, 10**6])
def test_each_member_keeps_its_bits_and_other_tensors_their_accuracy(members, bits, heavy):
    layout = Layout(scaled={"packed": (2000,), "x": (2000,)}, packed=frozenset(["packed"]), bits=bits)
    values, exact, bound = summed(layout, [(members - 1, 1, normal(0)), (1, heavy, normal(1))])
    assert (values["packed"] - exact).abs().max() <= bound / (2**bits - 2)
    assert (values["x"] - exact).norm() < 2e-4 * exact.norm()


@pytest.mark.parametrize("members", SIZES)
def test_a_histogram_is_exact_with_one_client_of_eight_million_rows(members):
    groups = [(members - 1, 1, normal(0).abs().round()), (1, 1, torch.full((2000,), 8e6, dtype=torch.float64))]
    values, exact, _ = summed(Layout(counts={"x": (2000,)}), groups)
    assert torch.equal(values["x"], exact)


@pytest.mark.parametrize("members", SIZES)
@pytest.mark.parametrize("kind", ["whole", "wide"])
def test_the_noisy_and_the_wide_grid_lose_nothing(members, kind):
    groups = [(members - 1, 1, (normal(0) * 1e6).round()), (1, 1, (normal(1) * 1e10).round())]
    values, exact, _ = summed(Layout(**{kind: {"x": (2000,)}}), groups)
    assert torch.equal(values["x"], exact)


@pytest.mark.parametrize(("members", "bits"), [(3, 32), (256, 32), (257, 34), (1000, 36), (LARGEST_ROSTER, 50)])
def test_only_a_large_cohort_sends_more_bits(members, bits):
    assert Layout(scaled={"x": (3200,)}).words(members) == 100 * bits + 12
    assert Layout(floats={"x": (3200,)}).words(members) == 3200 + 12


@pytest.mark.parametrize("members", SIZES)
@pytest.mark.parametrize("sign", [1, -1])
def test_a_cohort_that_all_overflow_does_not_wrap(members, sign):
    encoding = SCALED.encoding(members, (0,))
    vector = encoding.encode({"x": torch.full((2000,), sign * 1e30), "loss": torch.tensor(0.0)}, 1)
    own = encoding.decode(encoding.unpack(encoding.pack(vector.words())))
    assert own.saturated == 1
    assert (
        0.99 * 2 ** (encoding.full_width - 1)
        < sign * int(own.values["x"][0]) * members
        < 2 ** (encoding.full_width - 1)
    )


def test_every_bit_of_a_large_cohorts_upload_is_masked():
    encoding = SCALED.encoding(LARGEST_ROSTER, (0,))
    vector = encoding.zeros()
    vector.add_masks([(bytes(32), 1)])
    entries = encoding.unpack(encoding.pack(vector.words()))[:4000].view(np.uint64)
    shares = [(entries >> np.uint64(bit) & np.uint64(1)).mean() for bit in range(encoding.full_width)]
    assert 0.45 < min(shares) < max(shares) < 0.55
