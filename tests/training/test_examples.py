from collections import Counter

import pytest
import torch
from scipy import stats
from torch.utils.data import Subset

from fedcore.simulation.population import fingerprint
from fedcore.training.examples import Examples, split, split_each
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


def test_the_split_follows_the_seed_and_neither_the_client_nor_the_order():
    values = list(range(100))
    assert sides(values) == sides(values[::-1])
    assert sides(values, seed=1) != sides(values) == sides(values, client="c1")


def mixed_clients(changed=None):
    """Two share a table, and between them come clients of every other kind. One input may be `changed`."""
    inputs = torch.arange(600.0)[:, None] % 450
    if changed is not None:
        inputs[changed] += 0.5
    table = examples_of(inputs, torch.zeros(600)).source
    return {
        "first": Examples(table, torch.arange(300)),
        "people": Examples(table, torch.arange(300, 360), [f"p{row % 20}" for row in range(600)]),
        "empty": Examples(table, torch.arange(0)),
        "opaque": Examples(object(), torch.arange(1), opaque=True),
        "second": Examples(table, torch.arange(360, 500)),
        "no table": Examples(Subset(table, range(500, 550)), torch.arange(50)),
        "own table": examples_of(inputs[550:], torch.zeros(50)),
    }


def test_clients_split_together_get_the_sides_that_each_would_get_alone():
    clients = mixed_clients()
    for name, together in split_each(clients, 0.3, 7).items():
        alone = split(clients[name], 0.3, 7, name)
        assert together.train.rows.tolist() == alone.train.rows.tolist()
        assert together.test.rows.tolist() == alone.test.rows.tolist()


def test_a_change_to_any_clients_example_changes_the_fingerprint():
    changes = [None, 0, 299, 330, 499, 520, 599]
    prints = [fingerprint(split_each(mixed_clients(changed), 0, 0)) for changed in [None, *changes]]
    assert prints[0] == prints[1] and len(set(prints)) == len(changes)
