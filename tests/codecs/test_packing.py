import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedcore.codecs import packing
from fedcore.trusted.secagg.layout import Layout
from tests.support.rig import seeded


@seeded
@given(st.integers(2, 32), st.integers(0, 100), st.integers(0, 2**32))
def test_packed_words_are_the_numbers_bits_in_a_row(width, count, seed):
    numbers = np.random.default_rng(seed).integers(-(2 ** (width - 1)), 2 ** (width - 1), count).astype(np.int32)
    words = packing.pack(numbers.view(np.uint32), width)
    expected = sum((int(number) % 2**width) << (width * place) for place, number in enumerate(numbers))
    assert int.from_bytes(words.tobytes(), "little") == expected
    assert len(words) == packing.packed_length(count, width)
    assert packing.unpack(words, count, width).tolist() == numbers.tolist()


def summed(layout, cohort, bounds, reserved):
    """Through masks of 32 bits, of which only the lowest travel."""
    encoding = layout.encoding(len(cohort), layout.exponents(bounds, len(cohort)))
    total = encoding.zeros()
    for number, (weight, values) in enumerate(cohort):
        vector = encoding.encode(values, weight, reserved)
        vector.add_masks([(bytes([number]) * 32, 1)])
        total.add(encoding.unpack(encoding.pack(vector.words())))
        total.add_masks([(bytes([number]) * 32, -1)])
    return encoding, encoding.decode(total.words())


@seeded
@given(st.integers(2, 16), st.lists(st.integers(1, 10**6), min_size=1, max_size=20), st.booleans())
def test_a_packed_sum_is_right_to_half_a_step_each_even_when_all_peak_together(bits, weights, alike):
    draw = torch.Generator().manual_seed(bits)
    layout = Layout(scaled={"a": (5,), "b": (70,)}, packed=frozenset("b"), bits=bits)
    cohort = [
        (
            weight,
            {
                name: torch.ones(shape) if alike else torch.randn(shape, generator=draw)
                for name, shape in layout.scaled.items()
            },
        )
        for weight in weights
    ]
    bounds = {name: sum(weight * float(values[name].abs().max()) for weight, values in cohort) for name in "ab"}
    encoding, total = summed(layout, cohort, bounds, reserved=True)
    assert total.saturated == 0 and total.weight == sum(weights)
    for slot in encoding.slots:
        exact = sum(weight * values[slot.name].double() for weight, values in cohort)
        assert (total.values[slot.name] - exact).abs().max() <= len(cohort) * 2**slot.exponent * 0.5001


@pytest.mark.parametrize("bits", [2, 8])
def test_newcomers_to_a_grid_are_scaled_down_and_never_wrap(bits):
    layout = Layout(scaled={"b": (40,)}, packed=frozenset("b"), bits=bits)
    _, total = summed(layout, [(1, {"b": torch.full((40,), 100.0)})] * 4, {"b": 1.0}, reserved=False)
    assert total.saturated == 4 and 0.75 <= total.values["b"].min() <= total.values["b"].max() <= 1.25
