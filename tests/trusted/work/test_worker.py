"""Under DP no answer to the server depends on a row, and a client first proves that it can train."""

import math
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils.data import Dataset, TensorDataset

from fedcore import simulate
from fedcore.api import Data, FedcoreError, InputError, Job, Result, Total
from fedcore.api.tensors import snapshot
from fedcore.training import gpu
from fedcore.trusted import examples
from fedcore.trusted.examples import Split
from fedcore.trusted.work.rehearsal import first_works
from fedcore.trusted.work.worker import Worker
from tests.support.toy import Deep, Toy, toy_rows
from tests.support.worker import ONE_FULL_STEP, Rig, additions, app_with, flat, key

MODES = {
    "local": {"privacy": {}},
    "blocks": {"privacy": {}, "blocks": {"most": 1, "memory": 500}},
    "compressed": {"privacy": {}, "compression": {"rank": 1}, "strategy": {"name": "scaffold"}},
    "distributed": {"privacy": {"noise": "distributed"}},
    "clients": {"privacy": {"unit": "client", "noise": "distributed"}},
}


class Surveyed(Deep):
    def statistics(self, private):
        return {"mean": Total(lambda inputs, targets: targets, bound=1.0)}


class Broken(Exception):
    pass


class Listed(Dataset):
    """Raises any item that is an exception."""

    def __init__(self, items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, row):
        if isinstance(self.items[row], Exception):
            raise self.items[row]
        return self.items[row]


def table(count):
    return TensorDataset(*toy_rows(count, 0).values())


def worker_for(rig, data, **options):
    rows = examples.nothing() if data is None else examples.unpack(rig.workspace.job.app, data, private=True)[0]
    return Worker(rig.workspace, "c0", examples.split(rows, 0.3, 0, "c0"), **options)


def answers(rig, worker):
    """All but the numbers."""
    workspace, seen = rig.workspace, []
    worker.require_memory()
    worker.rehearse()
    with first_works(workspace) as works:
        uncounted = [replace(work, count=None) for work in works]
    for work in uncounted:
        outcome = worker.perform(work, key(), rig.complaints.append)
        shapes = {name: value.numel() for name, value in outcome.values.items()}
        seen.append(
            (work.query, outcome.failure, outcome.blocks, shapes, outcome.count is None, len(outcome.noise_key))
        )
    return seen


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("data", [None, table(0), table(1), []], ids=["nothing", "empty", "one", "empty list"])
def test_a_client_with_too_few_rows_answers_as_any_other(mode, data):
    rig = Rig(Surveyed(), **MODES[mode])
    found = answers(rig, worker_for(rig, data))
    assert found == answers(rig, worker_for(rig, table(30)))
    assert [failure for _, failure, *_ in found] == [None] * 3 and not rig.complaints


@pytest.mark.parametrize("task", ["update", "evaluation", "statistics"])
def test_no_rows_give_zeros_and_the_usual_noise(task):
    rig, seen = Rig(Surveyed(), privacy={}), []
    for rows in (examples.nothing(), examples.unpack(Toy(), table(30))[0]):
        with additions() as added:
            rig.perform(rows, task, count=100.0)
        seen.append(added)
    assert not flat(values for values, _ in seen[0]).any()
    assert [sigma for _, sigma in seen[0]] == [sigma for _, sigma in seen[1]] != []


def test_an_app_with_its_own_loop_answers_with_nothing():
    def result(self, model, data, turn):
        return Result(rows=len(data), loss=1.0)

    rig = Rig(app_with(fit=result, evaluate=result), **MODES["clients"])
    assert answers(rig, worker_for(rig, None)) == answers(rig, worker_for(rig, table(30)))
    assert not rig.complaints


def test_an_empty_table_needs_the_room_that_a_full_one_does():
    rig = Rig(app_with(lambda: Toy(hidden=9000).model()), privacy={})
    refusals = set()
    for count in (0, 30):
        with pytest.raises(InputError, match="needs about") as refusal:
            worker_for(rig, table(count), memory=1).require_memory()
        refusals.add(str(refusal.value))
    assert len(refusals) == 1


ODD = {
    "raises": Broken("a cell"),
    "too large": MemoryError(),
    "no pair": torch.ones(4),
    "text": ("word", torch.ones(())),
    "wider": (torch.ones(5), torch.ones(())),
    "float64": (torch.ones(4).double(), torch.ones(())),
    "whole numbers": (torch.ones(4).long(), torch.ones(())),
    "infinite": (torch.full((4,), math.inf), torch.tensor(math.nan)),
}


@pytest.mark.parametrize("position", [0, 7])
@pytest.mark.parametrize("odd", ODD)
def test_an_odd_example_is_absent_and_changes_no_answer(odd, position):
    rig, plain = Rig(privacy={}, train=ONE_FULL_STEP), list(table(20))
    mixed = Listed([*plain[:position], ODD[odd], *plain[position:]])
    rows, notes = examples.unpack(Toy(), mixed, private=True)
    expected = rig.before_noise(examples.unpack(Toy(), table(20))[0])
    torch.testing.assert_close(flat(rig.before_noise(rows)), flat(expected), rtol=0, atol=1e-5)
    assert notes or rig.complaints or odd == "infinite"
    usual = answers(rig, worker_for(rig, plain))
    assert answers(rig, worker_for(rig, mixed, memory=500)) == usual
    assert answers(rig, worker_for(rig, Listed([ODD[odd]]), memory=500)) == usual


def test_a_name_that_is_no_unicode_is_split_like_any_other():
    rows = examples.unpack(Toy(), Data(table(2), units=["\udcff", "a"]), private=True)[0]
    assert len(examples.split(rows, 1.0, 0, "c0").test) == 2


def mixing():
    return app_with(loss=lambda self, outputs, targets: (outputs[:, 0] - outputs.mean() - targets) ** 2)


@pytest.mark.parametrize("count", [0, 30])
@pytest.mark.parametrize(
    "wrap", [lambda rows: rows, lambda rows: Data(list(rows), like=(torch.ones(4), torch.ones(())))]
)
def test_an_app_that_mixes_examples_is_refused_with_or_without_rows(count, wrap):
    worker = worker_for(Rig(mixing(), privacy={}), wrap(table(count)))
    with pytest.raises(FedcoreError, match="depends on the other examples"):
        worker.rehearse()


def test_where_only_a_record_shows_the_form_an_app_that_mixes_examples_adds_nothing():
    rig = Rig(mixing(), privacy={}, train=ONE_FULL_STEP)
    assert answers(rig, worker_for(rig, [])) == answers(rig, worker_for(rig, list(table(30))))
    assert not flat(rig.before_noise(worker_for(rig, list(table(30))).data.train)).any()
    assert "depends on the other examples" in str(rig.complaints[0])


def weighted(self, outputs, targets):
    weight = torch.tensor([3.0])
    return nn.functional.binary_cross_entropy_with_logits(outputs[:, 0], targets, pos_weight=weight, reduction="none")


@pytest.mark.parametrize("mode", [*MODES, "no DP"])
def test_a_loss_that_fails_only_on_the_device_is_found_in_rehearsal(monkeypatch, stand_in, mode):
    options = MODES.get(mode, {})
    good, bad = (Rig(app, **options) for app in (Deep(), app_with(Deep().model, loss=weighted)))
    worker_for(bad, table(0)).rehearse()
    monkeypatch.setenv(gpu.VARIABLE, stand_in)
    worker_for(good, table(0)).rehearse()
    with pytest.raises(FedcoreError, match=f"(?s)App.loss.*on the device {stand_in}"):
        worker_for(bad, table(0)).rehearse()


@pytest.mark.parametrize("privacy", [{}, {"noise": "distributed"}, {"unit": "client", "noise": "distributed"}])
def test_a_simulation_finds_it_before_the_first_round(monkeypatch, stand_in, privacy):
    monkeypatch.setenv(gpu.VARIABLE, stand_in)
    job = Job(
        app=app_with(loss=weighted, metrics=lambda self, private: {}),
        privacy=privacy,
        train={"steps": 1} if not privacy else {},
    )
    with pytest.raises(InputError, match=r"App\.loss"):
        simulate(job, data=[list(table(30))] * 3)


@pytest.mark.parametrize(
    ("methods", "problem"),
    [
        ({"loss": lambda self, outputs, targets: outputs[:, 0] * math.nan}, "gave NaN"),
        ({"metrics": lambda self, private: {"m": Total(lambda *_: 1 / 0, bound=1.0)}}, "App.metrics"),
        ({"statistics": lambda self, private: {"m": Total(lambda *_: 1 / 0, bound=1.0)}}, "App.statistics"),
    ],
)
@pytest.mark.parametrize("mode", ["local", "distributed", "clients"])
def test_a_rehearsal_covers_every_task(methods, problem, mode):
    with pytest.raises(FedcoreError, match=problem):
        worker_for(Rig(app_with(**methods), **MODES[mode]), table(0)).rehearse()


@pytest.mark.parametrize("mode", [*MODES, "no DP"])
def test_a_rehearsal_reads_no_record_and_leaves_the_model_as_it_was(mode):
    rig = Rig(Surveyed(), **MODES.get(mode, {}))
    rows = examples.Examples(Listed([Broken()] * 5), torch.arange(5))
    rows = rows.with_traits(form=examples.unpack(Toy(), table(0))[0].form)
    before, state = snapshot(rig.workspace.model.state_dict()), torch.get_rng_state()
    Worker(rig.workspace, "c0", Split(rows, rows)).rehearse()
    torch.testing.assert_close(dict(rig.workspace.model.state_dict()), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), state)


def test_an_app_that_rejects_the_made_up_values_can_give_its_own():
    def loss(self, outputs, targets):
        assert (targets >= 18).all()
        return Toy.loss(self, outputs, targets)

    rig = Rig(app_with(loss=loss))
    with pytest.raises(FedcoreError, match="like="):
        worker_for(rig, table(0)).rehearse()
    worker_for(rig, Data(table(0), like=(torch.ones(4), torch.tensor(40.0)))).rehearse()


def test_a_patient_too_large_for_memory_is_absent_and_the_others_stay(monkeypatch):
    batch = examples.Examples.batch

    def limited(self, positions):
        if len(positions) > 100:
            raise MemoryError
        return batch(self, positions)

    rig, units = Rig(privacy={}, train=ONE_FULL_STEP), [str(min(row, 20)) for row in range(200)]
    rows = examples.unpack(Toy(), Data(table(200), units=units), private=True)[0]
    monkeypatch.setattr(examples.Examples, "batch", limited)
    found, expected = (flat(rig.before_noise(each)) for each in (rows, rows.select(torch.arange(20))))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)
    assert "MemoryError" in str(*rig.complaints)
