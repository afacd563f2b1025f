"""What fedcore assumes of Flower beyond its public API. A new release of flwr fails here first."""

import importlib
import logging
import sys

import pytest
import torch
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.supercore import constant, telemetry

from fedcore.api.errors import InputError
from fedcore.flower import client
from fedcore.flower.grid import FIRST_NODE, LocalGrid, claim_identity
from fedcore.flower.opening import first_message
from fedcore.flower.project import Project
from tests.flower.projects import GENERATIONS, write_project
from tests.support.commands import fedcore


def test_a_release_that_has_moved_a_name_is_refused_with_the_one_to_install(monkeypatch):
    monkeypatch.delitem(sys.modules, "fedcore.flower.internals")
    monkeypatch.setitem(sys.modules, "flwr.supercore.task_identity", None)
    with pytest.raises(InputError, match=r"(?s)task_identity.*flwr==1\.42"):
        importlib.import_module("fedcore.flower.internals")


def test_the_grid_can_still_set_a_messages_id():
    grid = LocalGrid(1, lambda message: Message(RecordDict(), reply_to=message))
    claim_identity()
    [name] = grid.push_messages([Message(RecordDict(), FIRST_NODE, "train")])
    [reply] = grid.pull_messages([name])
    assert reply.metadata.reply_to_message_id == name
    assert reply.metadata.message_id not in ("", name)


def test_telemetry_and_update_checks_still_have_the_switches_that_are_turned_off():
    assert "FLWR_TELEMETRY_ENABLED" in telemetry.create_event.__code__.co_names
    assert telemetry.FLWR_TELEMETRY_ENABLED == "0"
    assert constant.FLWR_DISABLE_UPDATE_CHECK == "FLWR_DISABLE_UPDATE_CHECK"


def test_a_clients_state_as_flower_1_42_encoded_it_still_opens():
    stored = torch.tensor(list(bytes.fromhex("0a150a046b657074220d0a0b0a057475726e7312021006")), dtype=torch.uint8)
    assert client._restore({"flower": {"state": stored}})["kept"] == ConfigRecord({"turns": 3})


def test_a_wait_for_more_nodes_is_noticed_though_flowers_log_is_silenced(tmp_path, caplog):
    caplog.set_level(logging.ERROR, logger="flwr")
    result = fedcore("flower", "run", write_project(tmp_path), "-c", "fewest=7")
    assert (result.status, "--nodes 7" in result.err) == (2, True)


@pytest.mark.parametrize("generation", GENERATIONS)
def test_a_job_does_not_wait_for_ever_on_a_strategy_that_wants_a_huge_fleet(tmp_path, generation):
    project = Project.read(write_project(tmp_path, generation))
    with pytest.raises(InputError, match="waits for 5,000 nodes"):
        first_message(project, project.run_config({"fewest": 5000}, "test"))
