"""From four differently coded exports to Table 1, a forest plot and curves, on clients that allow statistics."""

import re
from dataclasses import replace

import pandas as pd
import pytest
import torch
from statsmodels.duration.hazard_regression import PHReg
from statsmodels.duration.survfunc import SurvfuncRight

from fedcore import Job
from fedcore.api import RunError
from fedcore.server import algorithm
from tests.support.commands import fedcore
from tests.support.studies import study

EXPORTS = {"A": "a.csv", "B": "b.csv", "C": "c.xlsx", "D": "d.tsv"}
SIDECARS = {
    "B": '[columns]\nage = "Âge"\nsex = { name = "Sexe", codes = { 1 = "M", 2 = "F" } }\n',
    "C": '[columns]\nid = "Patient ID"\nstage = { codes = { 1 = "I", 2 = "II", 3 = "III" } }\n',
    "D": "[columns]\ndose = { missing = [99] }\nevent = { codes = { alive = 0, dead = 1 } }\n",
}


@pytest.fixture
def rows(federation):
    """Everyone's rows in the job's own terms. The exports are written, their clients enrolled and the job drafted."""
    table = study(480)[["id", "site", "age", "dose", "sex", "stage", "event", "days"]]
    table = table.assign(dose=table.dose.mask(table.index % 25 == 0))
    a, b, c, d = (part.drop(columns="site") for _, part in table.groupby("site"))
    paths = {name: federation.folder / file for name, file in EXPORTS.items()}
    a.to_csv(paths["A"], index=False)
    b = b.assign(sex=b.sex.map({"M": 1, "F": 2})).rename(columns={"age": "Âge", "sex": "Sexe"})
    b.to_csv(paths["B"], index=False, sep=";", decimal=",", encoding="cp1252")
    c.assign(stage=c.stage.str.len()).rename(columns={"id": "Patient ID"}).to_excel(paths["C"], index=False, startrow=2)
    d = d.assign(dose=d.dose.fillna(99), event=d.event.map({0: "alive", 1: "dead"}))
    d.rename(columns=str.upper).to_csv(paths["D"], index=False, sep="\t")
    for name, text in SIDECARS.items():
        paths[name].with_name(f"{EXPORTS[name]}.fedcore.toml").write_text(text, encoding="utf-8")
    with federation.listening():
        for name, path in paths.items():
            federation.join(name, data=path, policy={"jobs.without_dp": "statistics"})
    flags = ["--label", "event", "--time", "days", "--algorithm", "cox", "--set", "app.where=age < 78"]
    drafted = fedcore("new", federation.folder / "study", "--from", paths["A"], *flags)
    assert not drafted.status, drafted.err
    return table.query("age < 78")


def test_a_drafted_study_is_deployed_and_equals_the_pooled_analysis(federation, rows, log):
    job, folder = federation.folder / "study/job.toml", federation.folder
    server = federation.serve(Job.load(job, {"algorithm.by": "sex", "algorithm.grid": 2}))
    clients = federation.attend(*EXPORTS)
    for member in (server, *clients):
        member.result()
    assert "the model's prediction" in log.text and "splines" not in log.text

    estimates, complete = pd.read_csv(folder / "run/estimates.csv", index_col="term"), rows.dropna()
    design = pd.get_dummies(complete, columns=["sex", "stage"], prefix_sep="=")[estimates.index].astype(float)
    pooled = PHReg(complete.days, design, complete.event, strata=complete.site, ties="efron").fit()
    assert len(estimates) == 5 and list(estimates.estimate) == pytest.approx(pooled.params, abs=1e-6)
    assert list(estimates.std_error) == pytest.approx(pooled.bse, rel=1e-5)
    for sex, curve in pd.read_csv(folder / "run/curves.csv").query("time > 0").groupby("group"):
        exact = SurvfuncRight(*complete[complete.sex == sex][["days", "event"]].to_numpy().T)
        expected = exact.surv_prob[exact.surv_times.searchsorted(curve.time, "right") - 1]
        assert len(curve) > 10 and list(curve.survival) == pytest.approx(expected, abs=2e-3)
    report = (folder / "run/report.html").read_text(encoding="utf-8")
    assert all(words in report for words in ("forest plot", "Kaplan-Meier curves by sex", "Not meeting: age &lt; 78"))

    federation.attend(*EXPORTS)
    result = fedcore("stats", job, "--by", "stage", "--server", federation.home.path, "--out", folder / "table")
    table = pd.read_csv(folder / "table/table1.csv", index_col=[0, 1], encoding="utf-8-sig")
    for stage, part in rows.groupby("stage"):
        assert table.loc[("sex", "M"), f"stage = {stage}"].startswith(f"{(part.sex == 'M').sum()} (")
    assert "meet the criteria count: age < 78." in result.out
    assert re.search(r"(?m)^Characteristic ", result.out) and "(Q1 to Q3)" in result.out


@pytest.mark.parametrize("name", ["cox", "glm"])
def test_a_coefficient_that_isolates_the_oldest_patients_is_declined(federation, rows, monkeypatch, name):
    def ask(clause, state):
        given = honest(clause, state)
        if clause.name != "step":
            return given
        beta = torch.zeros_like(given.model["beta"])
        beta[..., :3] = torch.tensor([-50.0 * 90, 50.0, 5.0])
        return replace(given, model=given.model | {"beta": beta})

    honest, job = algorithm.ask, federation.folder / "study/job.toml"
    monkeypatch.setattr(algorithm, "ask", ask)
    if name == "glm":
        text = job.read_text(encoding="utf-8").replace('"survival"', '"binary"').replace('"cox"', '"glm"')
        job.write_text(re.sub(r"(?m)^(time|days) = .*\n", "", text), encoding="utf-8")
    server, _ = federation.serve(Job.load(job)), federation.attend(*EXPORTS)
    with pytest.raises(RunError, match=r"A, B, C, D \(.*too few patients"):
        server.result()
    home = federation.client("A")
    assert "step" not in [each["kind"] for each in home.ledger(home.policy()).statement()["releases"]]
