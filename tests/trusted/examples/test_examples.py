import hashlib
from collections import Counter

import pytest
import torch
from scipy import stats
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from fedcore.api import Data
from fedcore.api.randomness import derive_seed
from fedcore.api.simulation import Simulation
from fedcore.simulation.partition import deal
from fedcore.simulation.population import fingerprint
from fedcore.trusted.examples import Examples, split, split_each, unpack
from tests.support.toy import Toy, toy_rows
from tests.support.worker import ONE_FULL_STEP, Rig, examples_of, flat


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


def held_out(data, client="c0", **options):
    return split(unpack(Toy(), data)[0], 0.3, 0, client, **options).test.rows.tolist()


def test_with_keys_the_split_does_not_follow_the_columns_chosen():
    inputs, targets = toy_rows(200, 0).values()
    keys = [f"record {row}".encode() for row in range(200)]
    wide, narrow = (TensorDataset(inputs[:, :width], targets) for width in (4, 2))
    assert held_out(Data(wide, keys=keys)) == held_out(Data(narrow, keys=keys), "c1") != held_out(narrow)
    rest = Data(Subset(narrow, range(1, 200)), keys=keys[1:])
    assert [row + 1 for row in held_out(rest)] == [row for row in held_out(Data(wide, keys=keys)) if row]


def test_one_more_record_moves_no_other_that_shares_its_key():
    inputs = torch.arange(201).remainder(2).float()[:, None]

    def counts(rows):
        data = Data(TensorDataset(rows, torch.zeros(len(rows))), keys=[b"same"] * len(rows))
        return rows[held_out(data), 0].long().bincount()

    assert counts(inputs[1:]).min() > 15
    assert (counts(inputs) - counts(inputs[1:])).tolist() in ([0, 0], [1, 0])


def test_the_first_version_goes_by_the_client_and_the_contents_and_ignores_keys():
    inputs, targets = toy_rows(50, 0).values()
    salt, expected = derive_seed(0, "split", "lyon").to_bytes(8), []
    for row in range(50):
        content = hashlib.blake2b(inputs[row].numpy().tobytes() + targets[row].numpy().tobytes(), digest_size=16)
        draw = hashlib.blake2b(content.digest() + (1).to_bytes(8), digest_size=8, salt=salt)
        expected += [row] * (int.from_bytes(draw.digest()) < 0.3 * 2**64)
    data = Data(TensorDataset(inputs, targets), keys=[b"same"] * 50)
    assert held_out(data, "lyon", version=1) == expected != held_out(data, "lyon")


class Part(Subset):
    pass


TABLE = TensorDataset(*toy_rows(40, 0).values())
EXTRA = [row for row in range(10) for _ in range(10)]
OVERSAMPLED = {
    "subset": Subset(TABLE, [*range(40), *EXTRA]),
    "from the end": Subset(TABLE, [*range(40), *(row - 40 for row in EXTRA)]),
    "nested": Subset(Subset(TABLE, [*range(40), *range(10)]), [*range(50), *EXTRA]),
    "subclass": Part(TABLE, [*range(40), *EXTRA]),
    "of a list": Subset(list(TABLE), [*range(40), *EXTRA]),
    "twice": ConcatDataset([TABLE, TABLE]),
    "same tensors": TABLE + TensorDataset(*TABLE.tensors),
    "with a subset": TABLE + Subset(TABLE, EXTRA),
    "subset of those": Subset(TABLE + Subset(TABLE, EXTRA), range(139, -1, -1)),
}


def targets_of(examples):
    return {target for _, targets in examples.batches(64) for target in targets.tolist()}


@pytest.mark.parametrize("private", [False, True])
@pytest.mark.parametrize("kind", OVERSAMPLED)
def test_the_copies_of_a_record_are_one_unit_on_the_side_that_it_has_alone(kind, private):
    rig = Rig(privacy={}, train=ONE_FULL_STEP)
    found, expected = (
        split(unpack(Toy(), data, private=private)[0], 0.3, 0, "c0") for data in (OVERSAMPLED[kind], TABLE)
    )
    assert len(found.train) + len(found.test) == len(OVERSAMPLED[kind])
    for task, one, other in (("update", found.train, expected.train), ("evaluation", found.test, expected.test)):
        assert (targets_of(one), one.unit_count) == (targets_of(other), len(other))
        torch.testing.assert_close(*(flat(rig.before_noise(rows, task)) for rows in (one, other)), rtol=0, atol=1e-5)


def test_copies_are_one_unit_whatever_they_are_named():
    rows = unpack(Toy(), Data(OVERSAMPLED["subset"], units=list(map(str, range(140)))))[0]
    parts = split(rows, 0.3, 0, "c0")
    assert parts.train.unit_count + parts.test.unit_count == 40
    assert not targets_of(parts.train) & targets_of(parts.test)


@pytest.mark.parametrize("kind", OVERSAMPLED)
def test_copies_are_dealt_to_one_client(kind):
    hands = deal(unpack(Toy(), OVERSAMPLED[kind])[0], Simulation(clients=4), 0)
    assert [len(targets_of(hand)) for hand in hands.values()] == [10] * 4
