import pytest

from fedcore import Job
from fedcore.api import plugins
from tests.support.commands import fedcore
from tests.support.packages import on_the_path, register
from tests.support.toy import Toy

GOOD = '''\
from typing import Literal

from pydantic import Field

from fedcore import Strategy
from fedcore.api import Options


class Schedule(Options):
    kind: Literal["flat", "falling"] = "flat"
    then: "Schedule | None" = None


class Zesty(Strategy):
    """Is [bold]zesty\\x1b[2J."""

    rate: float = Field(description="How much.")
    schedule: Schedule = Schedule()
'''


@pytest.fixture
def site(tmp_path):
    (tmp_path / "listed_good.py").write_text(GOOD)
    (tmp_path / "listed_raising.py").write_text("import a_package_that_is_missing\n")
    (tmp_path / "listed_exiting.py").write_text("raise SystemExit('no licence')\n")
    broken = {"a_raises": "listed_raising:X", "b_exits": "listed_exiting:X", "c_other": "listed_good:Schedule"}
    broken |= {"d_malformed": "not a - module", "fedprox": "listed_good:Zesty"}
    register(tmp_path, "rival", {"fedcore.strategies": broken})
    register(tmp_path, "zest", {"fedcore.strategies": {"zesty": "listed_good:Zesty"}})
    return tmp_path


def listing():
    result = fedcore("list")
    assert result.status == 0, result.err
    return " ".join(result.out.split())


def test_broken_plugins_are_explained_and_hide_no_other(site):
    with on_the_path(site):
        text = listing()
    for expected in (
        "a_raises (rival 1.0) Cannot be used:",
        "No module named 'a_package_that_is_missing'). Repair or reinstall rival 1.0.",
        "SystemExit: no licence",
        '"c_other" is not a subclass of fedcore.Strategy',
        '"d_malformed" is installed but fails to load',
        "momentum = 0.5 How much of the last step carries over.",
        r"zesty (zest 1.0) Is [bold]zesty\x1b[2J. rate (required) How much.",
        'schedule.kind = "flat" One of "flat", "falling". schedule.then Client apps',
        "columns.NAME.min",
    ):
        assert expected in text


def test_a_name_that_two_packages_claim_is_refused_and_other_jobs_still_work(site):
    with on_the_path(site):
        with pytest.raises(ValueError, match=r"installed more than once, by fedcore-fl \S+ and rival 1\.0"):
            Job(app=Toy(), strategy={"name": "fedprox"})
        assert plugins.name_of(Job(app=Toy(), strategy={"name": "scaffold"}).strategy) == "scaffold"
