"""A model's estimates and curves reach the run folder, and each client's, as CSV."""

import csv
import json
import math
from dataclasses import astuple, replace

import numpy as np
import pandas as pd
import pytest
import torch

from fedcore import simulate
from fedcore.api import Estimate, Estimates, Methods, SurvivalCurves, Table
from fedcore.api.errors import PluginError
from fedcore.disk.homes import Home
from fedcore.network.client.results import keep
from fedcore.results.exhibits import plain
from fedcore.storage.runs import RunFolder
from tests.report.published import GROUPS, ROWS, Published, wald
from tests.support.deployment import Federation
from tests.support.packages import on_the_path, register
from tests.support.toy import toy_job

FILES = ("estimates.csv", "curves.csv")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    simulate(toy_job(folder, algorithm=Published()), out=folder / "run")
    return folder / "run"


def test_estimates_read_back_exactly_with_formulas_as_text(run):
    with (run / "estimates.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert list(rows[0]) == ["term", "estimate", "std_error", "conf_low", "conf_high", "p_value"]
    assert [row.pop("term") for row in rows] == [row.term.replace("=1+1", "'=1+1") for row in ROWS]
    numbers = [tuple(float(cell) if cell else None for cell in row.values()) for row in rows]
    assert numbers == [astuple(row)[1:] for row in ROWS]
    assert set(pd.read_csv(run / "estimates.csv", index_col="term").dtypes) == {np.dtype(float)}


def test_curves_have_a_row_for_each_group_and_time(run):
    table = pd.read_csv(run / "curves.csv")
    assert list(table) == ["group", "time", "survival", "conf_low", "conf_high"]
    assert list(table["group"].unique()) == ["ARM=A", "'=1+1", GROUPS[2].name]
    first = GROUPS[0]
    np.testing.assert_allclose(table.iloc[:37, 1:].T, [first.times, first.survival, first.low, first.high], 1e-13)


def test_the_stored_exhibits_are_strict_json_even_with_an_open_interval(run):
    json.loads((run / "exhibits.json").read_text(), parse_constant=pytest.fail)


def test_more_rounds_remove_the_files_until_the_run_ends_again(tmp_path):
    job, out = toy_job(tmp_path, algorithm=Published()), tmp_path / "run"
    simulate(job, out=out)
    before = [(out / name).read_bytes() for name in FILES]
    RunFolder(out).begin(job, 3)
    assert not any((out / name).exists() for name in FILES)
    simulate(job, out=out, resume=True)
    assert [(out / name).read_bytes() for name in FILES] == before


def test_a_deployed_run_and_its_clients_get_the_same_files(run, tmp_path):
    register(tmp_path / "site", "published", {"fedcore.algorithms": {"published": "tests.report.published:Published"}})
    with on_the_path(tmp_path / "site"), Federation(tmp_path) as federation:
        federation.enrol("a", "b", "c")
        server = federation.serve(federation.job(algorithm={"name": "published"}, train={}), "run")
        for member in (*federation.attend("a", "b", "c"), server):
            member.result()
    for folder in (tmp_path / "run", *tmp_path.glob("[abc]/runs/*")):
        assert [(folder / name).read_bytes() for name in FILES] == [(run / name).read_bytes() for name in FILES]
    assert len(list(tmp_path.glob("[abc]/runs/*"))) == 3


@pytest.mark.parametrize(
    "exhibits",
    ["text", [1], [{}], [{"kind": "estimates", "title": "", "rows": [{"term": "A", "estimate": "=1+1"}]}]],
)
def test_a_client_keeps_the_summary_but_no_csv_of_malformed_results(tmp_path, exhibits):
    keep(None, Home(tmp_path), json.dumps({"exhibits": {"exhibits": exhibits}}), b"")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["exhibits.json", "summary.json"]


def test_a_table_is_written_to_the_file_that_it_names_and_a_server_can_name_no_other(tmp_path):
    table = Table(title="", columns=["=A", "Größe"], rows=[["@B", -1.5], ["C", None]], file="table2.csv")
    stored = plain(None, "exhibits", table)
    exhibits = [stored, stored | {"file": "job.toml"}, stored | {"file": "../table1.csv"}]
    (folder := tmp_path / "run").mkdir()
    keep(None, Home(folder), json.dumps({"exhibits": {"exhibits": exhibits}}), b"")
    assert [path.name for path in tmp_path.rglob("*.*") if path.suffix != ".json"] == ["table2.csv"]
    assert (folder / "table2.csv").read_text("utf-8-sig").splitlines() == ["'=A,Größe", "'@B,-1.5", "C,"]


def curves(**changes):
    return SurvivalCurves(title="", x_label="", ticks=range(5), groups=[replace(GROUPS[0], **changes)])


def test_tensors_and_arrays_are_taken_and_nan_is_no_number():
    row = Estimate(term="A", estimate=torch.tensor(0.5), std_error=np.float32(2), p_value=math.nan)
    [stored] = plain(None, "exhibits", Estimates(title="", rows=(row,)))["rows"]
    assert json.dumps(list(stored.values())) == '["A", 0.5, 2.0, null, null, null]'
    shown = curves(times=torch.arange(37), low=np.full(37, np.nan), at_risk=torch.arange(5))
    [group] = json.loads(json.dumps(plain(None, "exhibits", shown)))["groups"]
    assert (group["times"], group["low"], group["at_risk"]) == (list(range(37)), [None] * 37, list(range(5)))


@pytest.mark.parametrize(
    ("exhibit", "message"),
    [
        (Estimates(title="", rows=[ROWS[0], Estimate(term="A", estimate="1")]), r"rows\[1\]\.estimate: .* a number"),
        (Estimates(title="", rows=[Estimate(term="A", estimate=torch.ones(2))]), "one number"),
        (Estimates(title="", rows=[Estimate(term=3)]), r"rows\[0\]\.term: .* string"),
        (Estimates(title="", rows=[("A", 1.0)]), r"rows\[0\]"),
        (Estimates(title="", rows=[replace(wald("A", 0, 1), conf_low=9)]), "conf_low is above conf_high"),
        (Estimates(title="", rows=[Estimate(term="A", p_value=2)]), "p_value"),
        (curves(low=[1.0]), r"groups\[0\]: .* differ in length"),
        (curves(times=range(37, 0, -1)), "not in order"),
        (curves(at_risk=[1]), "each of the ticks"),
        (Table(title="", columns=[], rows=[], file="job.toml"), "table1.csv"),
        (Methods(text=None), "Methods .* text"),
        (ROWS[0], "Return a list of"),
    ],
)
def test_a_plugins_mistake_is_named(exhibit, message):
    with pytest.raises(PluginError, match=f"Published.exhibits: .*{message}"):
        plain(Published(), "exhibits", exhibit)
