"""Runs that release 0.1.0 left unfinished, one for each kind of state, end as they did when 0.1.0 resumed them."""

import json
import logging
import re
import shutil
from pathlib import Path

import pytest

from fedcore import Job
from fedcore.disk import checkpoint
from fedcore.network.server.home import ServerHome
from fedcore.trusted.client.state import ClientState
from tests.release import study
from tests.release.test_fixtures import history, holds, weights
from tests.support.commands import fedcore
from tests.support.deployment import Federation
from tests.support.table_one import MEAN, by_row, figures, to_its_digits

STORED = Path(__file__).with_name("0.1.0-features")


def read(path):
    return json.loads(path.read_text())


def outcome(name, run):
    """What 0.1.0 made of the run. Today's has had the same rounds, with the same clients and ε."""
    then = read(STORED / f"{name}.json")
    assert holds(history(run), then["history"]) and holds(read(run / "summary.json"), then["summary"])
    return then


def resume(name, tmp_path, command="simulate"):
    run = shutil.copytree(STORED / name, tmp_path / name)
    result = fedcore(command, STORED / f"{name}.toml", "--out", run, "--resume")
    assert result.status == 0 and "Resuming after round" in result.err
    return run, outcome(name, run)


def scores(of):
    ends = {(name, place): end for name, both in of["intervals"].items() for place, end in enumerate(both)}
    return of["metrics"] | ends | {key: of[key] for key in ("test_rows", "test_clients")}


def test_no_private_key_or_path_of_a_machine_is_stored():
    for path in (path for path in STORED.rglob("*") if path.is_file()):
        assert not re.search(rb"PRIVATE KEY|(?<![\w+/=])/(tmp|home|Users|var|dev|work|root)/", path.read_bytes()), path


@pytest.mark.parametrize(
    "name",
    [
        "server-optimiser",
        "scaffold-on-disk",
        "personal-without-masks",
        "low-rank-and-bits",
        "best-and-patience",
        "half-of-the-statistics",
        "half-of-the-evaluation",
    ],
)
def test_a_run_ends_with_the_same_model_and_scores(name, tmp_path):
    run, then = resume(name, tmp_path)
    assert weights(run) == pytest.approx(then["model"], abs=1e-4)
    assert scores(read(run / "summary.json")) == pytest.approx(scores(then["scores"]), rel=1e-3)


def test_table_one_covers_the_groups_of_both_releases(tmp_path):
    run, then = resume("half-of-the-description", tmp_path, "stats")
    table, histograms = (each["rows"] for each in read(run / "exhibits.json")["exhibits"])
    [[_, rows]], [[_, _, *moments, _, _]], categories, ranges = then["tables"]
    # The earlier groups summed nothing for quartiles, so there are none.
    shown = by_row(table)
    assert shown.pop(("Rows", "n")) == [rows] and to_its_digits(shown.pop(("age", MEAN))[0]) == moments
    assert {row: figures(cell) for row, [cell] in shown.items()} == by_row(categories) and histograms == ranges


def test_an_adaptive_clip_goes_on_from_where_it_was(tmp_path):
    run, then = resume("adaptive-clip", tmp_path)
    assert history(run)[2]["clip"] == then["clips"][2] != then["clips"][0]


def test_fedsgd_keeps_its_momentum_and_its_count_of_rows(tmp_path):
    """The last two rounds have fresh noise, whose deviation in a weight is about 0.0001."""
    run, then = resume("fedsgd", tmp_path)
    assert weights(run) == pytest.approx(then["model"], abs=3e-3)


@pytest.mark.parametrize("name", ["after-the-scale", "while-unmasking", "while-evaluating"])
def test_a_deployed_round_goes_on_with_no_second_charge_or_release(name, tmp_path, caplog):
    with Federation(folder := tmp_path.resolve()) as federation, caplog.at_level(logging.INFO, "fedcore"):
        study.unpack(STORED / name, folder, federation.address)
        federation.home = ServerHome(folder / "server")
        server = federation.serve(Job.load(folder / "job.toml"), resume=True)
        for member in (server, *federation.attend(*study.CLIENTS)):
            member.result()
    then, ledger = outcome(name, folder / "run"), json.loads(fedcore("client", "ledger", folder / "a", "--json").out)
    assert weights(folder / "run") == pytest.approx(then["model"], abs=1e-4)
    assert "Resuming after round" in caplog.text and "fell short" not in caplog.text
    # That check is new, and is made only in a run without DP.
    releases = [[each["round"], each["kind"]] for each in ledger["releases"] if each["kind"] != "convergence"]
    assert releases == then["releases"] and ledger["epsilon_spent"] == pytest.approx(then["spent"])


def test_a_client_still_counts_the_rounds_that_it_has_trained_in():
    [path] = STORED.glob("after-the-scale/a/runs/*/state")
    assert checkpoint.read(path, ClientState, "").answered == {"update": 2}
