"""A deployed Flower client runs its owner's copy of the project, and nothing that a server names."""

import shutil
import tomllib

import pytest
import torch
from pydantic import ValidationError

from fedcore.api import InputError, Job, jobfile
from fedcore.api.turns import Turn
from fedcore.flower.client import seeded
from fedcore.trusted.disclosure import what_is_read
from tests.flower.projects import expected, flower_job, run_weights, write_project
from tests.support.deployment import Federation

TURN = Turn(client="a", round=1, lr=0.1, batch_size=None, epochs=None, steps=None, memory={})


def as_offered(job, **app):
    table = tomllib.loads(jobfile.dumps(job.model_copy(update={"simulation": None})))
    return Job.model_validate(table | {"app": table["app"] | app}, context={"folder": None})


def node_file(path, more=""):
    path.write_text(f'project = "project"\n{more}')
    return path


def test_clients_train_their_own_copies_and_a_failure_leaves_as_a_code(tmp_path):
    servers = write_project(tmp_path / "coordinator")
    owners = write_project(tmp_path / "owners", edits={"    draw =": "    assert index < 3, 'Row 7: HIV'\n    draw ="})
    (owners / "lines" / "server.py").unlink()
    with Federation(tmp_path) as federation:
        for index, name in enumerate("abcd"):
            federation.enrol(name, data=node_file(owners.parent / f"{name}.toml", f"node_config.partition-id={index}"))
        server, clients = federation.serve(flower_job(servers)), federation.attend(*"abcd")
        assert server.result()["status"] == "completed"
        for client in clients[:3]:
            client.result()
    assert run_weights(tmp_path / "run") == pytest.approx(expected(clients=3)[0], abs=1e-9)

    def holding(text, *folders):
        files = (path for folder in folders for path in (tmp_path / folder).rglob("*") if path.is_file())
        return [path for path in files if text in path.read_bytes()]

    assert holding(b"Row 7: HIV", "d")
    assert not holding(b"Row 7: HIV", "server", "run", "a")
    assert not holding(b"coordinator/project", *"abcd")


def test_an_offer_that_names_a_project_is_refused_without_running_it(tmp_path):
    job = flower_job(write_project(tmp_path))
    other = write_project(tmp_path / "other", edits={"import numpy as np": f"open({str(tmp_path / 'ran')!r}, 'w')"})
    with pytest.raises(ValidationError, match="a server cannot choose"):
        as_offered(job, project=str(other))
    assert not (tmp_path / "ran").exists()


def test_an_offer_cannot_make_a_client_build_a_boundless_model(tmp_path):
    with pytest.raises(ValidationError, match="smaller model"):
        as_offered(flower_job(write_project(tmp_path)), arrays=[{"name": "w", "dtype": "float64", "shape": [2**40]}])


def test_the_owner_is_shown_every_setting_whole(tmp_path):
    text = "a/" * 99
    job = flower_job(write_project(tmp_path), {"run_config": {"out": text, "step.size": 0.25}})
    shown = what_is_read(as_offered(job))
    assert all(part in shown for part in (text, "'step.size' = 0.25", "lr = 0.25", "lines 1.0"))


@pytest.mark.parametrize("table", ["run_config", "evaluate_config", "first_message"])
def test_a_server_sets_text_only_where_the_owner_allows_it(tmp_path, table):
    job = flower_job(write_project(tmp_path))
    setting = {"out": "elsewhere"}
    value = job.app.first_message.model_dump() | {"config": setting} if table == "first_message" else setting
    app = as_offered(job, **{table: value}).app
    with pytest.raises(InputError, match="allow_text"):
        app.load(tmp_path / "project")
    assert app.load(node_file(tmp_path / "node.toml", 'allow_text = ["out"]')).project.name == "lines 1.0"


def test_a_client_refuses_another_version_of_the_project_or_none(tmp_path):
    app = as_offered(flower_job(write_project(tmp_path))).app
    with pytest.raises(InputError, match=r"holds 'lines 0\.9', and the job is for 'lines 1\.0'"):
        app.load(write_project(tmp_path / "old", edits={'"1.0"': '"0.9"'}))
    shutil.rmtree(tmp_path / "project")
    with pytest.raises(InputError, match="names no Flower project"):
        app.load(tmp_path)


def test_a_deployed_clients_own_noise_does_not_follow_from_the_jobs_seed(tmp_path):
    noise = "return [np.random.rand(), __import__('random').random(), __import__('torch').rand(1).item()] + w - step"
    job = flower_job(write_project(tmp_path, edits={"return w - step": noise}))
    app, draws = as_offered(job).app, []
    for _ in range(2):
        model = job.app.model()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            app.fit(model, app.load(tmp_path / "project"), TURN)
        draws.append(model.line.w)
    assert (draws[0] != draws[1]).all()


def test_a_deployed_clients_torch_noise_follows_from_no_seed_since_32_bits_can_be_searched():
    with seeded(None):
        searched = torch.Generator().manual_seed(torch.initial_seed())
        assert not torch.equal(torch.rand(4), torch.rand(4, generator=searched))


def test_a_job_with_no_project_cannot_start_from_a_made_up_model(tmp_path):
    app = as_offered(flower_job(write_project(tmp_path))).app
    with pytest.raises(InputError, match=r"must set app\.project"):
        app.fit(app.model(), app.load(tmp_path / "project"), TURN)
