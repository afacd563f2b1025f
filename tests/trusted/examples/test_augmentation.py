import os
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset

from fedcore import simulate
from fedcore.api import Data, InputError, Job, Result, Total
from fedcore.trusted.examples import pin, split, unpack
from tests.support.toy import Toy, toy_rows
from tests.support.worker import ONE_FULL_STEP, Rig, app_with, delta_of, examples_of, flat

INPUTS, TARGETS = toy_rows(60, 0).values()
TABLE = TensorDataset(INPUTS, TARGETS)

GLOBAL = {"torch": lambda: float(torch.rand(())), "numpy": np.random.random, "python": random.random}
OWN = {"generator": lambda: np.random.default_rng().random(), "system": lambda: int.from_bytes(os.urandom(4)) / 2**32}


class Changed(Dataset):
    def __init__(self, draw, flips=False):
        self.draw, self.flips = draw, flips

    def __len__(self):
        return len(TABLE)

    def __getitem__(self, row):
        if self.flips:
            return INPUTS[row].flip(0) if self.draw() < 0.5 else INPUTS[row], TARGETS[row]
        return INPUTS[row] + self.draw(), TARGETS[row]


@pytest.mark.parametrize("flips", [False, True])
@pytest.mark.parametrize("generator", GLOBAL | OWN)
def test_a_deployed_clients_split_holds_across_restarts_whatever_the_generator(generator, flips):
    keys, trained = None, []
    for _ in range(3):
        rows, notes = unpack(Toy(), Changed((GLOBAL | OWN)[generator], flips), private=True)
        rows, keys = pin(rows, keys)
        parts = split(rows, 0.3, 0, "c0")
        trained.append(parts.train.rows.tolist())
        assert "augment=" in notes[0]
        # Two readings miss half of the flips from a generator that cannot be watched.
        assert not len(parts.test) or (flips and generator in OWN)
    assert trained[0] == trained[1] == trained[2] and 0 < len(trained[0]) < 60


def test_pinning_leaves_alone_a_data_set_that_comes_in_another_order():
    first, keys = pin(unpack(Toy(), list(TABLE), private=True)[0], None)
    second, _ = pin(unpack(Toy(), list(TABLE)[::-1], private=True)[0], keys)
    one, other = (split(rows, 0.3, 0, "c0").test.rows for rows in (first, second))
    assert one.tolist() == sorted((59 - other).tolist()) != []


def test_one_random_example_decides_nothing_for_the_others():
    class Mostly(Changed):
        def __getitem__(self, row):
            return TABLE[row] if row else super().__getitem__(row)

    found, plain = (
        split(unpack(Toy(), each, private=True)[0], 0.3, 0, "c0") for each in (Mostly(OWN["system"]), TABLE)
    )
    for one, other in ((found.train, plain.train), (found.test, plain.test)):
        assert set(one.rows.tolist()) - {0} == set(other.rows.tolist()) - {0}


@pytest.mark.parametrize("generator", GLOBAL)
@pytest.mark.parametrize("flips", [False, True])
def test_a_simulation_trains_on_random_examples_and_does_not_score_them(tmp_path, caplog, generator, flips):
    data = [Changed(GLOBAL[generator], flips)] * 3
    simulate(Job(app=Toy(), rounds=1), data=data, out=tmp_path)
    run = simulate(Job(app=Toy(), rounds=2), data=data, out=tmp_path, resume=True)
    assert len(run.history) == 2 and run.metrics == {}
    assert "augment=" in caplog.text


@pytest.mark.parametrize("generator", OWN)
def test_under_dp_a_simulation_refuses_a_split_that_would_not_hold(generator):
    with pytest.raises(InputError, match=r"(?s)generator of its own.*augment="):
        simulate(Job(app=Toy(), privacy={}), data=[Changed(OWN[generator], flips=True)] * 3)


def test_a_data_set_that_seeds_its_own_draws_is_not_taken_for_random():
    class Made(Changed):
        def __getitem__(self, row):
            torch.manual_seed(row)
            return torch.randn(4), TARGETS[row]

    for private in (False, True):
        rows, notes = unpack(Toy(), Made(None), private=private)
        assert not notes and len(split(rows, 0.3, 0, "c0").test)


def shifted(one):
    assert one.shape == (4,)
    return one.add_(5)


class Surveyed(Toy):
    def statistics(self, private):
        return {"first": Total(lambda inputs, targets: inputs[:, 0], bound=100.0)}


@pytest.mark.parametrize("privacy", [None, {}, {"noise": "distributed"}])
@pytest.mark.parametrize("source", [TABLE, list(TABLE)], ids=["table", "list"])
def test_training_alone_sees_the_augmentation(source, privacy):
    rig = Rig(Surveyed(), privacy=privacy, train={} if privacy else ONE_FULL_STEP)
    rows, plain = unpack(Toy(), Data(source, augment=shifted))[0], examples_of(INPUTS.clone(), TARGETS)
    for task, same in (("update", examples_of(INPUTS + 5, TARGETS)), ("evaluation", plain), ("statistics", plain)):
        found, expected = (rig.perform(each, task, count=60.0).values for each in (rows, same))
        torch.testing.assert_close(flat(found.values()), flat(expected.values()))
    assert not rig.complaints


def test_an_apps_own_loop_gets_augmented_examples():
    seen = []

    def fit(self, model, data, turn):
        seen.extend(inputs for inputs, _ in DataLoader(data, batch_size=60))
        return Result(rows=len(data))

    Rig(app_with(fit=fit)).perform(unpack(Toy(), Data(TABLE, augment=shifted))[0])
    torch.testing.assert_close(seen, [INPUTS + 5])


def test_clients_that_could_train_together_augment_too():
    def run(data):
        job = Job(app=Toy(), rounds=1, simulation={"clients": 12})
        return simulate(job, data=data)

    keys = [bytes([row]) for row in range(60)]
    found, expected = (
        run(Data(TABLE, keys=keys, augment=shifted)),
        run(Data(TensorDataset(INPUTS + 5, TARGETS), keys=keys)),
    )
    torch.testing.assert_close(found.model.state_dict(), expected.model.state_dict())
    assert found.metrics["loss"] != pytest.approx(expected.metrics["loss"])


def test_random_augmentation_follows_the_seed():
    rig, rows = Rig(), unpack(Toy(), Data(TABLE, augment=lambda one: one + torch.randn(4)))[0]
    assert torch.equal(delta_of(rig.perform(rows)), delta_of(rig.perform(rows)))
    assert not torch.equal(delta_of(rig.perform(rows)), delta_of(rig.perform(unpack(Toy(), TABLE)[0])))


def test_under_dp_an_example_that_the_augmentation_fails_on_is_absent():
    def picky(one):
        assert not torch.equal(one, INPUTS[3])
        return one

    rig, rows = Rig(privacy={}, train=ONE_FULL_STEP), unpack(Toy(), Data(TABLE, augment=picky))[0]
    found, expected = (flat(rig.before_noise(each)) for each in (rows, rows.select(torch.arange(60) != 3)))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)


def test_an_augmentation_that_changes_the_shape_is_refused():
    with pytest.raises(InputError, match="Keep the input's type and shape"):
        simulate(Job(app=Toy()), data=[Data(TABLE, augment=lambda one: one[:2])] * 3)
