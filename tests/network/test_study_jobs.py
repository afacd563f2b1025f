"""`stats` and `evaluate` pass through the same policy, secure sum and ledger as training."""

import json

import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from fedcore.api import InputError
from tests.support.commands import fedcore
from tests.support.deployment import Federation

NAMES = ("a", "b", "c")


@pytest.fixture
def federation(tmp_path):
    with Federation(tmp_path) as federation:
        yield federation


def pooled(federation):
    return pd.concat([pd.read_csv(federation.table(name)) for name in NAMES])


def statement(federation, name="a"):
    home = federation.client(name)
    return home.ledger(home.policy()).statement()


def deployed(federation, *arguments):
    clients = federation.attend(*NAMES)
    result = fedcore(*arguments, "--server", federation.home.path)
    assert result.status == 0, result.err
    for client in clients:
        client.result()
    return result


def test_deployed_stats_match_the_pooled_table_and_reach_every_client(federation):
    federation.enrol(*NAMES)
    out = federation.folder / "stats"
    result = deployed(federation, "stats", federation.job_file(), "--out", out)
    assert f"{pooled(federation)['age'].mean():.1f}"[:-1] in result.out
    assert json.loads((out / "summary.json").read_text())["test_rows"] == 180
    [copy] = federation.folder.glob("b/runs/*")
    assert json.loads((copy / "exhibits.json").read_text()) == json.loads((out / "exhibits.json").read_text())
    assert not (copy / "model.safetensors").exists()
    assert [release["kind"] for release in statement(federation)["releases"]] == ["description"]


def test_stats_are_charged_to_a_budget_and_refused_without_dp(federation):
    federation.enrol(*NAMES, max_epsilon=1.5)
    server, clients = federation.serve(federation.job(task="stats"), "open"), federation.attend(*NAMES)
    for member in (server, *clients):
        with pytest.raises(InputError, match="differential privacy"):
            member.result()
    deployed(federation, "stats", federation.job_file(privacy={"epsilon": 1}), "--out", federation.folder / "private")
    assert statement(federation)["epsilon_spent"] == pytest.approx(1)


def test_deployed_evaluation_scores_every_row_and_a_client_can_score_its_own(federation):
    federation.enrol(*NAMES)
    job, run, out = federation.job_file(), federation.folder / "trained", federation.folder / "scored"
    assert fedcore("simulate", job, "--out", run).status == 0
    deployed(federation, "evaluate", run, job, "--out", out)

    def auroc(*names):
        tables = [federation.table(name) for name in names]
        scores = [float(line) for table in tables for line in fedcore("predict", run, table).out.split()[1:]]
        return roc_auc_score(pd.concat(map(pd.read_csv, tables))["sick"], scores)

    assert json.loads((out / "summary.json").read_text())["metrics"]["auroc"] == pytest.approx(auroc(*NAMES), abs=2e-3)
    assert (out / "model.safetensors").read_bytes() == (run / "model.safetensors").read_bytes()
    own = fedcore("client", "score", federation.folder / "b")
    shown = next(line.split()[1] for line in own.out.splitlines() if line.split()[:1] == ["auroc"])
    assert float(shown) == pytest.approx(auroc("b"), abs=3e-3)


def test_a_client_scores_a_model_that_it_trained_on_the_rows_that_it_held_out(federation):
    federation.enrol(*NAMES)
    assert "no model yet" in fedcore("client", "score", federation.folder / "a").err
    server, clients = federation.serve(federation.job()), federation.attend(*NAMES)
    held_out = server.result()["test_rows"]
    for client in clients:
        client.result()
    shown = [fedcore("client", "score", federation.folder / name).out for name in NAMES]
    assert sum(int(text.split("On ")[1].split()[0]) for text in shown) == held_out
