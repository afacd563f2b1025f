from collections import Counter

import pytest
import torch
from scipy import stats

from fedcore.training.examples import split
from tests.training.rig import examples_of


def sides(values, units=None, seed=0, client="c0"):
    values = torch.tensor(values)
    parts = split(examples_of(values[:, None].float(), values % 2, units), 0.3, seed, client)
    return [Counter(values[part.rows].tolist()) for part in (parts.train, parts.test)]


@pytest.mark.parametrize("position", [0, 77, 300])
@pytest.mark.parametrize("added", [1000, 5], ids=["new", "copy"])
def test_adding_a_row_moves_no_other_across_the_split(position, added):
    values = [row % 120 for row in range(300)]
    before, after = sides(values), sides([*values[:position], added, *values[position:]])
    assert all(old <= new for old, new in zip(before, after, strict=True))
    assert (after[0] - before[0]) + (after[1] - before[1]) == {added: 1}


@pytest.mark.parametrize("values", [list(range(3000)), [7] * 3000], ids=["distinct", "copies"])
def test_the_test_side_gets_its_fraction(values):
    assert stats.binomtest(sides(values)[1].total(), 3000, 0.3).pvalue > 0.001


def test_a_persons_rows_stay_on_one_side_whoever_else_is_there():
    train, test = sides(list(range(300)), [f"p{row % 60}" for row in range(300)])
    assert train and test
    assert not {row % 60 for row in train} & {row % 60 for row in test}
    rest = [row for row in range(300) if row % 60]
    assert set(sides(rest, [f"p{row % 60}" for row in rest])[1]) == {row for row in test if row % 60}


def test_the_split_follows_the_seed_and_the_client_and_not_the_order():
    values = list(range(100))
    assert sides(values) == sides(values[::-1])
    assert sides(values, seed=1) != sides(values) != sides(values, client="c1")
