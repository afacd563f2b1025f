import threading

import pytest
import tomli_w
import torch

from fedcore.api.errors import InputError
from fedcore.api.randomness import derive_seed, seeded
from fedcore.console.coordinator.uploads import read_job
from tests.support.deployment import APP


def read(completed=None, **table):
    return read_job(tomli_w.dumps({"app": APP} | table), "study.toml", completed or {})


@pytest.mark.parametrize("key", ["app", "strategy", "algorithm"])
def test_a_file_of_code_is_refused_and_never_run(tmp_path, key):
    (code := tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    with pytest.raises(InputError, match=rf"study.toml, line \d+: {key}.name: .* only installed plugins"):
        read(**{key: {"name": f"{code}:Mine"}})
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("name", "option"), [("flower", "project"), ("language", "pretrained")])
def test_an_app_can_be_given_no_folder(tmp_path, name, option):
    with pytest.raises(InputError, match=rf"study.toml, line 3: app.{option}: "):
        read(app={"name": name, option: str(tmp_path)})


def test_the_simulation_is_dropped_unread():
    assert read(simulation={"data": "absent.csv", "no_such_key": 1}).simulation is None


@pytest.mark.parametrize("start", ["8", "../7", "7/..", "7/model.safetensors", "", 7, ["7"]])
def test_start_names_nothing_but_a_completed_job(tmp_path, start):
    assert read({"7": tmp_path}, start="7").start == tmp_path
    for given in (start, str(tmp_path)):
        with pytest.raises(InputError, match=r"study.toml, line 1: start: must name a job that this server has"):
            read({"7": tmp_path}, start=given)


def test_a_check_on_another_thread_leaves_a_runs_first_model_as_its_seed_gives_it():
    begun, ended = threading.Event(), threading.Event()

    def check():
        with seeded(2, "model"):
            begun.set()
            assert ended.wait(30)

    page = threading.Thread(target=check)
    with seeded(1, "model"):
        page.start()
        begun.wait(0.2)
        drawn = torch.rand(3)
    ended.set()
    page.join()
    assert drawn.equal(torch.rand(3, generator=torch.Generator().manual_seed(derive_seed(1, "model"))))
