import json
import sqlite3
from contextlib import closing

import pytest
import torch
from safetensors.torch import save_file

from fedcore import Job
from fedcore.api import InputError, RunError
from fedcore.disk.homes import SUMMARY, Home
from fedcore.storage import models, start
from fedcore.storage.registry import Places, Registry
from fedcore.storage.runs import METRICS, RunFolder
from fedcore.training.weights import Weights, build_model
from fedcore.trusted.client.effects import Charge, Release
from fedcore.trusted.privacy.budget import Cost
from fedcore.trusted.privacy.composition import Spend
from fedcore_clients.tabular import Tabular
from tests.support.ledgers import open_ledger
from tests.support.toy import Toy

NESTED = "[" * 5000 + "]" * 5000


@pytest.fixture
def ledger(tmp_path):
    """A file that this process has never opened, with one job in it."""
    ledger = open_ledger(tmp_path / "first", dataset="patients")
    ledger.create()
    ledger.admit(b"run", "job", Spend(0.5, 20.0, 1e-5, 0.5))
    ledger.charge(b"run", Charge(1, "update", Cost(train=0.5)))
    ledger.release(b"run", Release(1, "update", 10, 3))
    return (tmp_path / "first").rename(tmp_path / "ledger.sqlite")


def edit(path, statement):
    with closing(sqlite3.connect(path)) as db, db:
        db.execute(statement)


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE jobs SET run = 'text'",
        "UPDATE jobs SET planned = NULL",
        "UPDATE jobs SET renyi_order = 1",
        "UPDATE jobs SET train = 0.25",
        "UPDATE jobs SET name = CAST(x'ff' AS TEXT)",
        "UPDATE entries SET numbers = NULL",
        "DELETE FROM jobs",
        "ALTER TABLE jobs RENAME COLUMN assumes TO other",
    ],
)
def test_a_ledger_with_impossible_contents_is_refused(ledger, statement):
    edit(ledger, statement)
    with pytest.raises(InputError, match=r"(?s)ledger.sqlite: this file is damaged.*Restore it"):
        open_ledger(ledger).statement()


def test_a_damaged_index_does_not_make_the_budget_whole_again(ledger):
    table, _, index = ledger.read_bytes().rpartition(b"patients")
    ledger.write_bytes(table + b"patientz" + index)
    with pytest.raises(InputError, match="damaged"):
        open_ledger(ledger).epsilon_spent()


def test_a_database_is_examined_again_when_someone_else_has_changed_it(tmp_path):
    registry = Registry(path := tmp_path / "registry.sqlite")
    registry.create()
    registry.invite("a", b"key", 2**40)
    assert registry.invited() == {"a": Places(0, 1)}
    (copy := tmp_path / "copy").write_bytes(path.read_bytes())
    edit(copy, "UPDATE invitations SET uses = 'many'")
    copy.replace(path)
    with pytest.raises(InputError, match="damaged"):
        registry.invited()


def test_json_that_is_nested_too_deeply_counts_as_damaged(tmp_path):
    for name in (METRICS, SUMMARY):
        (tmp_path / name).write_text(f"{NESTED}\n")
    assert RunFolder(tmp_path).is_complete()
    for read in (RunFolder(tmp_path).history, lambda: Home(tmp_path).read_record(SUMMARY, Places, "Delete it.")):
        with pytest.raises(InputError, match="damaged"):
            read()


def test_metrics_are_read_as_their_types_or_refused(tmp_path):
    (tmp_path / METRICS).write_text('{"round": "1"}\n')
    assert [(line["round"], line["metrics"]) for line in RunFolder(tmp_path).history()] == [(1, {})]
    (tmp_path / "other" / METRICS).mkdir(parents=True)
    with pytest.raises(InputError, match="cannot read"):
        RunFolder(tmp_path / "other").history()


def test_a_shape_that_torch_cannot_hold_is_damage(tmp_path):
    header = json.dumps({"weight": {"dtype": "F32", "shape": [0, 2**63], "data_offsets": [0, 0]}}).encode()
    (path := tmp_path / "model").write_bytes(len(header).to_bytes(8, "little") + header)
    with pytest.raises(InputError, match="damaged"):
        models.read_into(path, Toy().model())
    with pytest.raises(InputError, match="not a whole safetensors file"):
        start.read(Job(app=Toy(), start=path))


@pytest.mark.parametrize(
    ("bias", "problem"),
    [
        (torch.ones(1, dtype=torch.complex64), "complex64"),
        (torch.ones(1, dtype=torch.int8), "int8"),
        (torch.tensor([1e300], dtype=torch.float64), "infinity"),
    ],
)
def test_a_start_whose_numbers_would_not_survive_loading_is_refused(tmp_path, bias, problem):
    save_file({"weight": torch.ones(1, 4), "bias": bias}, path := tmp_path / "model")
    with pytest.raises(InputError, match=problem):
        start.read(Job(app=Toy(), start=path))


@pytest.mark.parametrize("change", [{"encoder.source": torch.tensor([7, 7])}, {"output.bias": torch.tensor([1j])}])
def test_a_model_with_the_right_shapes_and_impossible_values_does_not_fit(tmp_path, change):
    model = build_model(Tabular(label="y", objective="regression", columns={"x": {}}), 0)
    assert all(model.state_dict()[name].shape == tensor.shape for name, tensor in change.items())
    save_file(model.state_dict() | change, path := tmp_path / "model")
    with pytest.raises(InputError, match="does not fit"):
        models.read_into(path, model)


@pytest.mark.parametrize("name", ["bias", "other"])
def test_a_saved_tensor_that_has_no_place_in_the_model_is_named(name):
    with pytest.raises(RunError, match=f'"{name}" has no place'):
        Weights.of(Toy().model()).load({name: torch.ones(2)})
