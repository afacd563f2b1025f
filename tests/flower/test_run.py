"""`fedcore flower run`."""

import os
import subprocess
import sys

import pytest

from tests.flower.projects import GENERATIONS, expected, flowers_weights, write_project
from tests.support.commands import fedcore

both_generations = pytest.mark.parametrize("generation", GENERATIONS)


@both_generations
def test_flowers_fedavg_on_our_grid_is_gradient_descent_on_the_pooled_rows(tmp_path, generation):
    project = write_project(tmp_path, generation)
    result = fedcore("flower", "run", project, "--nodes", 3, "--run-config", "rounds=2 step.size=0.2")
    assert result.status == 0
    assert "NONE of fedcore's privacy" in result.err
    assert flowers_weights(tmp_path) == pytest.approx(expected(clients=3, rounds=2, rate=0.2)[0], abs=1e-12)


def test_the_nodes_come_from_the_projects_federation_and_the_config_from_a_file(tmp_path):
    federation = '[tool.flwr.federations]\ndefault = "a"\na.options.num-supernodes = 5\n[project]'
    project = write_project(tmp_path, edits={"[project]": federation})
    (tmp_path / "config.toml").write_text("[step]\nsize = 0.3\n")
    assert fedcore("flower", "run", project, "-c", tmp_path / "config.toml").status == 0
    assert flowers_weights(tmp_path) == pytest.approx(expected(clients=5, rate=0.3)[0], abs=1e-12)


def test_node_config_reaches_every_node(tmp_path):
    assert fedcore("flower", "run", write_project(tmp_path), "--node-config", "partition-id=0 a='b c'").status == 0
    assert flowers_weights(tmp_path) == pytest.approx(expected(clients=1)[0], abs=1e-12)


def test_flowers_own_secagg_workflow_runs(tmp_path):
    workflow = """
from flwr.server import LegacyContext
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
app = ServerApp()
@app.main()
def main(grid, context):
    parts = server_fn(context)
    DefaultWorkflow(SecAggPlusWorkflow(3, 2, max_weight=50))(grid, LegacyContext(context, parts.config, parts.strategy))
"""
    edits = {
        "app = ServerApp(server_fn=server_fn)": workflow,
        "app = ClientApp(": "from flwr.client.mod import secaggplus_mod\napp = ClientApp(mods=[secaggplus_mod], ",
    }
    assert fedcore("flower", "run", write_project(tmp_path, "older", edits), "--nodes", 3).status == 0
    assert flowers_weights(tmp_path) == pytest.approx(expected(clients=3)[0], abs=1e-4)


@both_generations
def test_a_strategy_that_wants_more_nodes_is_not_left_waiting(tmp_path, generation):
    result = fedcore("flower", "run", write_project(tmp_path, generation), "-c", "fewest=7")
    assert result.status == 2
    assert "--nodes 7" in result.err


@both_generations
def test_a_failing_node_is_left_out_and_reported(tmp_path, generation):
    project = write_project(tmp_path, generation, {"    draw =": "    assert index < 2, 'no disk'\n    draw ="})
    result = fedcore("flower", "run", project, "--nodes", 3)
    assert result.status == 0
    assert "3 of 9 train messages, first with AssertionError: no disk (lines/task.py, line 7)" in result.err
    assert flowers_weights(tmp_path) == pytest.approx(expected(clients=2)[0], abs=1e-12)


@pytest.mark.parametrize(
    ("edits", "told"),
    [
        ({"turns.append(round)": "raise SystemExit('gone')"}, "6 of 6 train messages, first with SystemExit: gone"),
        ({"    first =": "    1 / 0\n    first ="}, "ServerApp raised ZeroDivisionError: division by zero (lines/ser"),
    ],
)
def test_a_run_in_which_nothing_trains_fails(tmp_path, edits, told):
    result = fedcore("flower", "run", write_project(tmp_path, edits=edits))
    assert result.status == 1
    assert told in result.err


@pytest.mark.parametrize(
    ("edits", "arguments", "told"),
    [
        ({"[project]": "[project"}, [], "line 2: not valid TOML"),
        ({"tool.flwr.app.components": "tool.other"}, [], "has no [tool.flwr.app.components]"),
        ({"lines.client:app": "lines.client"}, [], 'clientapp = "MODULE:NAME"'),
        ({"lines.client:app": "lines.klient:app"}, [], "Correct the name"),
        ({"lines.client:app": "lines.server:app"}, [], 'no ClientApp called "app"'),
        ({"from lines import task": "import absent_package"}, [], "Install the project's dependencies"),
        ({"fewest = 2": "fewest = [2]"}, [], "'fewest' will not do"),
        ({}, ["-c", "round=2"], 'Did you mean "rounds"?'),
        ({}, ["-c", "rounds=two"], "rounds takes no text"),
        ({}, ["-c", "rounds 2"], "not KEY=VALUE"),
    ],
)
def test_a_bad_project_or_setting_is_refused_before_anything_runs(tmp_path, edits, arguments, told):
    result = fedcore("flower", "run", write_project(tmp_path, edits=edits), *arguments)
    assert result.status == 2
    assert told in result.err
    assert not (tmp_path / "final.npz").exists()


def test_a_folder_that_is_no_project_is_refused(tmp_path):
    result = fedcore("flower", "run", tmp_path)
    assert result.status == 2
    assert "has no pyproject.toml" in result.err


def test_telemetry_is_off_whatever_the_environment_says_and_neither_ray_nor_torch_loads():
    code = """
import os, sys, fedcore.flower.run
from flwr.supercore import telemetry
print(telemetry.FLWR_TELEMETRY_ENABLED, os.environ["FLWR_DISABLE_UPDATE_CHECK"], {"ray", "torch"} & set(sys.modules))
"""
    unset = {key: value for key, value in os.environ.items() if not key.startswith("FLWR_")}
    done = subprocess.run([sys.executable, "-c", code], env=unset, capture_output=True, text=True, timeout=120)
    assert done.stdout.split() == ["0", "1", "set()"], done.stderr
