"""A made-up later release, with more options and other defaults, meets the files and the peers of this one."""

import tomllib

import pytest
from pydantic import Field

import fedcore_clients.tabular
from fedcore import Job, simulate
from fedcore.api import InputError, Options
from fedcore.api.sections import Cohort, Train
from fedcore.network import wire_pb2 as wire
from fedcore.trusted import offers
from fedcore.trusted.contract import Contract
from fedcore.trusted.offers import as_offered
from fedcore.trusted.owner import consent
from fedcore.trusted.owner.admission import admit
from fedcore.trusted.owner.home import ClientHome
from fedcore.trusted.owner.policy import Refusal
from fedcore.trusted.owner.upgrade import upgrade as upgrade_folder
from fedcore_clients.tables import Column
from fedcore_clients.tabular import Tabular
from tests.release import study


class Extras(Options):
    size: int = 3


class LaterTrain(Train):
    nesterov: bool = False


class LaterCohort(Cohort):
    min_size: int = 2


class LaterColumn(Column):
    log: bool = False


class LaterTabular(Tabular):
    dropout: float = 0.0
    columns: dict[str, LaterColumn]


class LaterJob(Job):
    train: LaterTrain = Field({}, validate_default=True)
    cohort: LaterCohort = LaterCohort()
    extras: Extras = Extras()


class CarefulJob(Job):
    """Adds its keys as `jobfile.dumps` asks."""

    patience: int = Field(5, exclude_if=lambda value: value == 5)
    extras: Extras | None = None


@pytest.fixture
def upgrade(monkeypatch):
    def upgrade():
        monkeypatch.setattr(fedcore_clients.tabular, "Tabular", LaterTabular)
        monkeypatch.setattr(offers, "Job", LaterJob)

    return upgrade


def take(folder, offer):
    """The client's part in the run, if it needs nobody's answer."""
    upgrade_folder(home := ClientHome(folder / "a"))
    return admit(home, consent.Proposal.read(offer, "a", offer.roster["a"]), pytest.fail)


def offer_of(job, folder):
    roster = study.stored_offer(folder).roster
    return wire.Offer(run=Contract.of(job).run_id(b"nonce"), nonce=b"nonce", job=as_offered(job), roster=roster)


@pytest.mark.parametrize("run", ["interrupted", "interrupted-private"])
def test_it_resumes_a_run(folder, upgrade, caplog, run):
    upgrade()
    job = LaterJob.load(folder / run / "job.toml")
    assert (job.app.dropout, job.train.nesterov, job.cohort.min_size) == (0.0, False, 3)
    assert simulate(job, out=folder / run, resume=True).summary["rounds"] == 4
    assert "Resuming after round 2" in caplog.text


@pytest.mark.parametrize(
    ("key", "value"), [("train.nesterov", True), ("app.dropout", 0.5), ("app.columns.age.log", True)]
)
def test_it_refuses_to_resume_with_a_new_option_set(folder, upgrade, key, value):
    upgrade()
    with pytest.raises(InputError, match=f"{key} was not set when this run began"):
        simulate(LaterJob.load(folder / "interrupted/job.toml", {key: value}), out=folder / "interrupted", resume=True)


def test_a_changed_default_does_not_slip_into_a_resumed_run(folder, upgrade):
    upgrade()
    with pytest.raises(InputError, match=r"(?s)cohort.min_size was 3 .* now 2.*Resume with .*job.toml as the job"):
        simulate(LaterJob.load(folder / "interrupted.toml"), out=folder / "interrupted", resume=True)


def test_a_run_does_not_resume_with_a_table_added_or_its_columns_in_another_order(folder):
    columns = tomllib.loads((job := folder / "interrupted/job.toml").read_text())["app"]["columns"]
    for change, words in (
        ({"simulation.devices": {}}, "simulation.devices was not set"),
        ({"app.columns": dict(reversed(columns.items()))}, "the order of app.columns was"),
    ):
        with pytest.raises(InputError, match=words):
            simulate(Job.load(job, change), out=folder / "interrupted", resume=True)


def test_it_starts_from_a_run_and_warns_only_of_what_was_changed(folder, upgrade, caplog):
    upgrade()
    simulate(LaterJob.load(folder / "finished.toml", {"start": "finished", "rounds": 1}))
    assert "had another" not in caplog.text
    columns = dict(reversed(tomllib.loads((folder / "finished.toml").read_text())["app"]["columns"].items()))
    changes = {"app.dropout": 0.5, "app.columns": columns}
    simulate(LaterJob.load(folder / "finished.toml", {"start": "finished", "rounds": 1} | changes))
    assert "had another app.dropout, app.columns." in caplog.text


def test_its_client_knows_an_earlier_server_s_run_again(folder, upgrade):
    upgrade()
    part = take(folder, study.stored_offer(folder))
    assert isinstance(part.proposal.job.app, LaterTabular) and part.proposal.job.cohort.min_size == 3


def test_its_client_refuses_a_job_that_it_would_train_otherwise_than_its_peers(folder, monkeypatch):
    defaults = Tabular.train_defaults
    monkeypatch.setattr(Tabular, "train_defaults", lambda app, private: defaults(app, private) | {"batch_size": 7})
    with pytest.raises(Refusal, match=r"reads train\.batch_size differently"):
        take(folder, study.stored_offer(folder))


def test_an_earlier_client_takes_its_server_s_job_unless_a_new_option_is_set(folder):
    path, budget = folder / "deployed-interrupted/job.toml", {"privacy.epsilon": 0.1}
    assert take(folder, offer_of(CarefulJob.load(path, budget), folder))
    for key, value in (("patience", 6), ("extras", {})):
        with pytest.raises(Refusal, match=f"{key}: unknown key"):
            take(folder, offer_of(CarefulJob.load(path, budget | {key: value}), folder))
