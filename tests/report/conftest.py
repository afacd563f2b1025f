import pytest

from fedcore import simulate
from tests.report.published import Published
from tests.report.study import study_job
from tests.support.toy import Toy


@pytest.fixture(autouse=True)
def _with_charts(charts):
    pass


def _run(factory, name, baselines=False, **options):
    folder = factory.mktemp("study")
    simulate(study_job(folder, **options), out=folder / name, baselines=baselines)
    return folder / name


@pytest.fixture(scope="session")
def plain(tmp_path_factory):
    return _run(tmp_path_factory, "plain", baselines=True, rounds=5, simulation={"dropout": 0.25})


@pytest.fixture(scope="session")
def private(tmp_path_factory):
    return _run(tmp_path_factory, "private", baselines=True, privacy={"epsilon": 2})


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    return _run(tmp_path_factory, "published", algorithm=Published(), app=Toy(), rounds=25)


@pytest.fixture(scope="session")
def stats(tmp_path_factory):
    return _run(tmp_path_factory, "stats", task="stats")
