import runpy
import tomllib
from contextlib import chdir
from pathlib import Path

import pytest

from fedcore import Job
from fedcore.api import InputError, plugins
from tests.support.commands import fedcore, files_under
from tests.support.packages import on_the_path, register


@pytest.fixture(autouse=True)
def workplace(tmp_path):
    with chdir(tmp_path):
        yield


@pytest.mark.parametrize("kind", ["algorithm", "strategy", "app"])
def test_a_new_package_passes_its_own_tests_one_of_which_runs_its_job(tmp_path, kind):
    assert fedcore("new", "mine", "--template", kind).status == 0
    with on_the_path(tmp_path / "mine"):
        tests = [test for name, test in runpy.run_path("mine/test_mine.py").items() if name.startswith("test_")]
        assert [test() for test in tests] == [None, None]


@pytest.mark.parametrize(
    ("folder", "kind", "name", "class_name"),
    [
        ("my-strategy", "strategy", "my_strategy", "MyStrategy"),
        ("strategy", "strategy", "strategy", "MyStrategy"),
        ("client app", "app", "client_app", "MyClientApp"),
        ("deep/er/fedcore-Zürich", "app", "zurich", "Zurich"),
        ("2nd $try", "strategy", "2nd_try", "My2ndTry"),
        ("state", "algorithm", "state", "MyState"),
        ("none", "app", "none", "MyNone"),
        ("test", "app", "test", "MyTest"),
        ("病院", "app", "my_app", "MyApp"),
    ],
)
def test_any_folder_name_gives_an_entry_point_that_loads(tmp_path, folder, kind, name, class_name):
    assert fedcore("new", folder, "--template", kind).status == 0
    project = tomllib.loads(Path(folder, "pyproject.toml").read_text())["project"]
    register(tmp_path / folder, project["name"], project["entry-points"])
    with on_the_path(tmp_path / folder):
        plugin = getattr(Job.load(Path(folder, "job.toml"), {f"{kind}.name": name}), kind)
        assert (type(plugin).__name__, plugins.name_of(plugin)) == (class_name, name)


def test_the_app_refuses_a_table_that_it_cannot_read_by_name():
    fedcore("new", "mine", "--template", "app")
    Path("other.csv").write_text("age,sick\n50,1\n")
    with pytest.raises(InputError, match=r"other\.csv: .*pressure"):
        Job.load("mine/job.toml").app.load(Path("other.csv"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["used", "--template", "app"], "job.toml exists, and is never overwritten"),
        (["used/job.toml", "--template", "app"], "cannot write in this folder"),
        (["fedprox", "--template", "strategy"], '"fedprox" is taken'),
        (["fl", "--template", "strategy"], '"fl" is taken'),
        (["mine", "--template", "stratgy"], 'Did you mean "strategy"?'),
        (["mine", "--template", "app", "--label", "sick"], "takes no other option"),
        (["mine", "--from", "table.csv"], "--from needs --label"),
        (["mine"], "nothing to start from"),
    ],
)
def test_a_refusal_says_why_and_writes_nothing(tmp_path, arguments, message):
    Path("used").mkdir()
    Path("used/job.toml").write_text("mine")
    before = files_under(tmp_path)
    result = fedcore("new", *arguments)
    assert result.status == 2 and message in result.err
    assert files_under(tmp_path) == before
