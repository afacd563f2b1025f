import sys

import pytest

import fedcore
from fedcore import Job, Strategy, simulate
from fedcore.api import InputError, plugins
from tests.support.toy import Toy

PLUGIN = """\
from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from fedcore import ClientApp, Strategy
from fedcore.api import Options
from fedcore_test_neighbour import RATE


@dataclass
class Note:
    text: str


class Schedule(Options):
    kind: Literal["flat", "falling"] = "flat"


class Damped(Strategy):
    rate: float = RATE
    schedule: Schedule = Schedule()


class Misspelt(Strategy):
    def updates(self, params, state, aggregate): ...


class Named(Strategy):
    name: str = "mine"


class Unfinished(ClientApp):
    def loss(self, outputs, targets): ...
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "mine.py").write_text(PLUGIN)
    (tmp_path / "broken.py").write_text("x = 1\ny = x / 0\n")
    (tmp_path / "fedcore_test_neighbour.py").write_text("RATE = 0.5\n")
    (tmp_path / "job.toml").write_text('[app]\nname = "tabular"\nlabel = "y"\ncolumns = { x = {} }\n')
    return lambda overrides: Job.load(tmp_path / "job.toml", overrides)


def test_a_plugin_file_may_postpone_annotations_and_import_its_neighbour(load):
    strategy = load({"strategy.name": "mine.py:Damped", "strategy.schedule.kind": "falling"}).strategy
    assert (strategy.rate, strategy.schedule.kind) == (0.5, "falling")


def test_an_edited_plugin_file_is_read_again(load, tmp_path):
    load({"strategy.name": "mine.py:Damped"})
    (tmp_path / "mine.py").write_text(PLUGIN.replace("= RATE", "= 0.25"))
    assert load({"strategy.name": "mine.py:Damped"}).strategy.rate == 0.25


@pytest.mark.parametrize(
    ("key", "name", "message"),
    [
        ("strategy", "mine.py", 'Write "mine.py:ClassName"'),
        ("strategy", "mine:Damped", 'write "file.py:Damped"'),
        ("strategy", "mine.py:damped", 'has no class "damped". Did you mean "Damped"?'),
        ("strategy", "yours.py:Damped", "cannot read"),
        ("strategy", "broken.py:Damped", "ZeroDivisionError: division by zero (broken.py, line 2)"),
        ("strategy", "mine.py:Note", "is not a subclass of fedcore.Strategy"),
        ("strategy", "mine.py:Misspelt", 'defines "updates" but no hook, so it is FedAvg. Did you mean "update"?'),
        ("strategy", "mine.py:Named", 'has an option "name"'),
    ],
)
def test_a_plugin_that_cannot_serve_is_refused_with_the_reason(load, key, name, message):
    with pytest.raises(InputError) as caught:
        load({f"{key}.name": name})
    assert message in str(caught.value)


def test_an_app_needs_a_model_to_train(load):
    with pytest.raises(InputError, match="Unfinished must define model"):
        load({"app": {"name": "mine.py:Unfinished"}})


def test_a_file_is_never_run_where_only_installed_plugins_are_allowed():
    with pytest.raises(ValueError, match="only installed plugins"):
        plugins.find(Strategy, "mine.py:Damped", None)


def test_a_class_given_for_an_object_says_so():
    with pytest.raises(ValueError, match=r"Write Toy\(\)"):
        Job(app=Toy)


def test_a_path_given_for_a_job_says_so():
    with pytest.raises(TypeError, match=r"Job\.load"):
        simulate("job.toml")


def test_every_public_name_can_be_imported():
    assert {"ClientApp", "Job", "Strategy", "simulate"} <= set(fedcore.__all__)
    assert all(getattr(module, name) for module in (fedcore, fedcore.api) for name in module.__all__)
