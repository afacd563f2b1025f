from fractions import Fraction

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedcore.trusted.secagg.fixed_point import FixedPoint, Slot, exponent_for
from tests.support.rig import seeded

cohorts = st.lists(st.tuples(st.floats(-1e12, 1e12), st.integers(1, 1_000_000)), min_size=1, max_size=12)


def add_up(cohort, exponent):
    encoding = FixedPoint((Slot("x", (2,), exponent),), len(cohort))
    total = encoding.zeros()
    for value, weight in cohort:
        total.add(encoding.encode({"x": torch.tensor([value, -value], dtype=torch.float64)}, weight).words())
    return encoding.decode(total.words())


@seeded
@given(cohorts)
def test_the_wide_grid_matches_exact_fractions_to_float64_rounding(cohort):
    total, bound = add_up(cohort, None), sum(abs(value) * weight for value, weight in cohort)
    exact = float(sum(Fraction(value) * weight for value, weight in cohort))
    assert total.values["x"].tolist() == pytest.approx([exact, -exact], rel=0, abs=bound * 2**-50 + 12 * 2**-81)
    assert (total.weight, total.saturated) == (sum(weight for _, weight in cohort), 0)


@seeded
@given(cohorts)
def test_a_grid_set_from_the_summed_magnitudes_fits_everyone_to_half_a_step_each(cohort):
    bound, members = sum(abs(value) * weight for value, weight in cohort), len(cohort)
    exponent = exponent_for(bound, members)
    total, exact = add_up(cohort, exponent), sum(Fraction(value) * weight for value, weight in cohort)
    assert total.saturated == 0
    assert abs(Fraction(float(total.values["x"][0])) - exact) <= members * 2.0**exponent * 0.500001
    assert 2.0**exponent <= (bound + 1e-22) * members * 2**-28


@seeded
@given(st.integers(1, 40), st.sampled_from([None, -20, 0, 30]), st.floats(1e33, 1e38))
def test_a_cohort_that_all_overflow_fills_the_range_without_wrapping_and_says_so(members, exponent, value):
    value = value if exponent is None else value * 1e-23 * 2.0**exponent
    total = add_up([(value, 1000)] * members, exponent)
    assert (total.saturated, total.weight) == (members, 1000 * members)
    full = 2.0**110 if exponent is None else 2.0 ** (31 + exponent)
    assert total.values["x"].tolist() == pytest.approx([full, -full], rel=1e-7)


def test_a_grid_far_too_fine_for_one_tensor_silences_nobody_in_the_others():
    encoding = FixedPoint((Slot("bait", (1,), -150), Slot("rest", (1,), -10)), 3)
    total = encoding.zeros()
    for bait, rest, weight in [(0.0, 1.0, 7), (0.5, 2.0, 11), (0.25, 4.0, 13)]:
        total.add(encoding.encode({"bait": torch.tensor([bait]), "rest": torch.tensor([rest])}, weight).words())
    opened = encoding.decode(total.words())
    assert (float(opened.values["rest"]), opened.weight, opened.saturated) == (7 + 22 + 52, 31, 2)


def test_mixed_slots_keep_their_names_shapes_and_order_of_entries():
    values = {
        "transposed": torch.arange(6.0).reshape(2, 3).T,
        "scalar": torch.tensor(-0.375),
        "empty": torch.zeros(0, 2),
        "half": torch.tensor([1.5, -2.0], dtype=torch.bfloat16),
        "long": torch.arange(2.0**20 + 3),
    }
    exponents = {"transposed": 0, "scalar": None, "empty": 0, "half": None, "long": 1}
    encoding = FixedPoint(tuple(Slot(name, tuple(value.shape), exponents[name]) for name, value in values.items()), 3)
    total = encoding.decode(encoding.encode(values, 2).words())
    assert all(torch.equal(total.values[name], 2 * value.double()) for name, value in values.items())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("exponent", [-20, None])
def test_a_mean_taken_in_parts_is_the_whole_sum_divided_in_float64(dtype, exponent):
    encoding = FixedPoint((Slot("first", (3,), exponent), Slot("large", (7, 10_000), exponent)), 3)
    values = {"first": torch.ones(3), "large": torch.linspace(-1, 1, 70_000).reshape(7, -1)}
    total = encoding.decode(encoding.encode(values, 7).words())
    assert torch.equal(total.mean("large", dtype), (total.values["large"] / 7).to(dtype))
    torch.testing.assert_close(total.mean("large", torch.float32), values["large"], rtol=0, atol=1e-6)
