"""Batches of one shape, in which each example draws its own place."""

from unittest import mock

import pytest
import torch

from fedcore.trusted.work import slots


@pytest.mark.parametrize(("at_once", "width"), [(1, 1), (20, 5), (10_000, 32)])
@pytest.mark.parametrize("count", [1, 7, 300])
def test_each_example_is_computed_in_the_slot_that_it_drew_in_a_batch_of_one_shape(at_once, width, count):
    def rows_of(inputs, targets):
        assert len(inputs) == width
        return {"sum": inputs + targets, "slot": torch.arange(width)}

    inputs = torch.arange(count)
    drawn = torch.randint(width, (count,), generator=torch.Generator().manual_seed(count))
    with mock.patch.object(slots, "draw", return_value=drawn):
        found = slots.by_row(rows_of, at_once)(inputs, 2 * inputs)
    assert torch.equal(found["slot"], drawn)
    assert torch.equal(found["sum"], 3 * inputs)
