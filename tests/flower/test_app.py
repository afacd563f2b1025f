"""A Flower client as the client app of a simulated job."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from fedcore import simulate
from fedcore.api import InputError
from tests.flower.projects import GENERATIONS, expected, flower_job, flowers_weights, run_weights, write_project
from tests.support.commands import fedcore

both_generations = pytest.mark.parametrize("generation", GENERATIONS)

FIRST = '{"line.w": Array(np.ones(3)), "b": Array(np.zeros(1))}'


def trained(run):
    return torch.cat(sorted(run.model.state_dict().values(), key=len, reverse=True)).numpy()


def job_file(folder, app=""):
    text = f'rounds = 3\n[app]\nname = "flower"\nproject = "project"\n{app}\n[simulation]\ndata = "."\nclients = 4\n'
    (folder / "job.toml").write_text(text)
    return folder / "job.toml"


@both_generations
def test_secure_fedavg_gives_flowers_result_and_only_the_declared_metrics(tmp_path, generation):
    project = write_project(tmp_path, generation)
    app = {"run_config": {"step": {"size": 0.05}}, "metrics": {"loss": 5, "mae": 2}}
    run = simulate(flower_job(project, app))
    assert fedcore("flower", "run", project, "--nodes", 4, "-c", "step.size=0.05").status == 0

    weights, errors = expected(rate=0.05)
    assert trained(run) == pytest.approx(flowers_weights(tmp_path), abs=1e-9)
    assert trained(run) == pytest.approx(weights, abs=1e-9)
    assert run.metrics == pytest.approx({"loss": (errors**2).mean(), "mae": abs(errors).mean()})
    assert "oldest" not in repr(run)


def test_a_nodes_state_outlasts_a_resume_and_the_serverapp_never_finishes(tmp_path):
    write_project(tmp_path)
    job, out = job_file(tmp_path), tmp_path / "run"
    assert fedcore("simulate", job, "--out", out, "--set", "rounds=2").status == 0
    assert fedcore("simulate", job, "--out", out, "--resume").status == 0
    assert run_weights(out) == pytest.approx(expected()[0], abs=1e-9)
    assert load_file(out / "model.safetensors").keys() == {"line.w", "b"}
    assert not (tmp_path / "final.npz").exists()


def test_client_level_dp_clips_a_flower_clients_update(tmp_path):
    privacy = {"unit": "client", "epsilon": 1000, "clip": 1e-3, "clip_quantile": 0}
    run = simulate(flower_job(write_project(tmp_path), privacy=privacy))
    assert run.summary["privacy"]["unit"] == "client"
    assert 1e-3 < np.linalg.norm(trained(run) - [1, 1, 1, 0]) < 4e-3


def test_record_level_dp_is_refused(tmp_path):
    write_project(tmp_path)
    result = fedcore("simulate", job_file(tmp_path), "--out", tmp_path / "run", "--set", "privacy.epsilon=1")
    assert result.status == 2
    assert '"client"' in result.err


def test_the_seed_fixes_numpys_draws_on_the_server_and_the_clients(tmp_path):
    edits = {"np.ones(3)": "np.random.rand(3)", "return w - step": "return np.random.rand(3) + w - step"}
    project = write_project(tmp_path, edits=edits)
    before = np.random.get_state()[1].copy()
    first, again, other = (simulate(flower_job(project, seed=seed, rounds=1)).model.line.w for seed in (0, 0, 1))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert np.array_equal(np.random.get_state()[1], before)


def test_a_state_dict_with_batch_norm_loads_back_and_is_refused_under_dp(tmp_path):
    network = "torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))"
    edits = {
        FIRST: f"{network}.state_dict()",
        "from flwr.app import Array,": "import torch\nfrom flwr.app import Array,",
        "    w, b, count = task.train(": f"    net, count = {network}, 1\n    # ",
        '    model["line.w"], model["b"] = Array(w), Array(b)': "    net.load_state_dict(model.to_torch_state_dict())\n"
        "    net(torch.ones(5, 3))\n    model = ArrayRecord(net.state_dict())",
    }
    project = write_project(tmp_path, edits=edits)
    run = simulate(flower_job(project, {"test_fraction": 0}, strategy={"name": "fedadam"}))
    own = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))
    own.load_state_dict(run.model.state_dict())
    # Equal rows have no variance, so each round leaves 0.9 of it, unless the server's optimiser gets hold of it.
    assert own[1].running_var.tolist() == pytest.approx([0.9**3] * 2)
    with pytest.raises(InputError, match='the layer "1"'):
        simulate(flower_job(project, privacy={"unit": "client"}))


@pytest.mark.parametrize(
    ("edits", "app", "told"),
    [
        ({}, "run_config = { round = 2 }", 'Did you mean "rounds"?'),
        ({}, "[train]\nlr = 0.5", "set app.run_config instead"),
        ({}, "[train]\nweight_decay = 0.1", "set app.run_config instead"),
        ({}, "[personal]\nfine_tune = 1", "Use personal.layers"),
        ({}, f'run_config = {{ out = "{"x" * 201}" }}', "200 characters"),
        ({}, "metrics = { auc = 1 }", "no number 'auc'; it has ['num-examples', 'eval_loss', 'mae', 'oldest']"),
        ({"    first =": "    1 / 0\n    first ="}, "", "line 4: app.project: the ServerApp raised ZeroDivisionError"),
        ({"    config = context.run_config": "    return"}, "", "sends no message"),
        ({"np.zeros(1)": "np.arange(2)"}, "", "'b' holds int64 values"),
        ({"Array(b)": "Array(w)"}, "", "gave 'b' as float64 of shape (3,)"),
        ({'model["b"]': 'model["c"]'}, "", "added the array 'c'"),
        ({'{"num-examples": count})': "{})"}, "", 'Add "num-examples"'),
        ({"@app.evaluate()": ""}, "", "set app.test_fraction = 0"),
        ({"turns.append(round)": "turns[9]"}, "", "IndexError: list index out of range (lines/task.py, line 14)"),
    ],
)
def test_a_project_that_cannot_be_a_job_is_refused_before_the_run(tmp_path, edits, app, told):
    write_project(tmp_path, edits=edits)
    result = fedcore("simulate", job_file(tmp_path, app), "--out", tmp_path / "run")
    assert result.status == 2
    assert told in result.err
    assert not (tmp_path / "run").exists()
