"""One small plugin, unchanged, gets masks, DP, resuming, predictions, a report and deployment."""

import html
import io
import logging
import re

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file, save_file
from sklearn.cluster import KMeans

from fedcore import Job, simulate
from fedcore.api import InputError, State
from fedcore.testing import check_algorithm
from tests.algorithms.kmeans import Kmeans
from tests.support.commands import fedcore
from tests.support.deployment import Federation
from tests.support.packages import on_the_path, register

NAMES = ("a", "b", "c")
MIDDLES = np.array([[-0.5, -0.4], [0.0, 0.5], [0.5, -0.2]])
START = np.array([[-0.9137, 0.1021], [0.3079, 0.8943], [0.1193, -0.0871]])
"""Not round numbers, so that no row is as near to one as to another."""
COLUMNS = {"age": {"min": 0, "max": 128}, "pressure": {"min": 64, "max": 192}}
APP = {"name": "tabular", "label": "sick", "columns": COLUMNS}
OF_NETWORKS = re.compile(r"network|epoch|gradient|weights|strategy|training loss|trains the|averages|model of")


class Converging(Kmeans):
    def ask(self, state, query):
        return None if state.extra else State(state.model)

    def update(self, state, query, totals):
        after = super().update(state, query, totals)
        return after if after.measures["shift"] else State(after.model, {"converged": {"yes": torch.ones(1)}})


class Jittery(Kmeans):
    def update(self, state, query, totals):
        return State({"centres": state.model["centres"] + torch.rand(1) / 100})


@pytest.fixture(scope="module", autouse=True)
def installed(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    points = {"kmeans": "tests.algorithms.kmeans:Kmeans", "converging": f"{__name__}:Converging"}
    register(site, "clusters", {"fedcore.algorithms": points})
    with on_the_path(site):
        yield


@pytest.fixture
def federation(tmp_path):
    """Each client has mostly one cluster, so that no client alone could find all three."""
    draw = np.random.default_rng(0)
    for name, shares in zip(NAMES, 0.1 + 0.7 * np.eye(3), strict=True):
        points = (MIDDLES[draw.choice(3, 400, p=shares)] + draw.normal(0, 0.2, (400, 2))).clip(-1, 1)
        table = pd.DataFrame((64 * points + [64, 128]).round(), columns=list(COLUMNS))
        table.assign(sick=draw.integers(2, size=400)).to_csv(tmp_path / f"{name}.csv", index=False)
    save_file({"centres": torch.from_numpy(START)}, tmp_path / "start.safetensors")
    with Federation(tmp_path) as federation:
        yield federation


def job_file(federation, **options):
    return federation.job_file(**{"rounds": 3, "app": APP, "algorithm": {"name": "kmeans"}} | options)


def from_start(federation, **options):
    return job_file(federation, start="start.safetensors", app=APP | {"test_fraction": 0}, **options)


def scaled(federation, *names):
    table = pd.concat(pd.read_csv(federation.table(name)) for name in names)
    return (table[list(COLUMNS)].to_numpy() - [64, 128]) / 64


def reference(federation, steps):
    return KMeans(3, init=START, n_init=1, max_iter=steps, tol=0).fit(scaled(federation, *NAMES))


def succeed(*arguments):
    result = fedcore(*arguments)
    assert result.status == 0, result.err
    return result


def run(job, *arguments, out="run"):
    succeed("simulate", job, "--out", job.parent / out, *arguments)
    return job.parent / out


def centres(folder):
    return load_file(folder / "model.safetensors")["centres"].numpy()


def report(folder):
    page = re.sub(r"(?s)<style.*?</style>|<[^>]+>", "", (folder / "report.html").read_text(encoding="utf-8"))
    return " ".join(html.unescape(page).split())


@pytest.mark.parametrize("rounds", [1, 3])
def test_with_masks_each_round_is_a_step_of_scikit_learn_on_the_pooled_rows(federation, rounds):
    found = centres(run(from_start(federation, rounds=rounds)))
    assert found == pytest.approx(reference(federation, rounds).cluster_centers_, abs=1e-9)


@pytest.mark.parametrize("noise", ["local", "distributed"])
def test_under_dp_the_centres_are_near_the_exact_ones_and_not_equal(federation, noise):
    job = from_start(federation, privacy={"epsilon": 3, "noise": noise})
    found = centres(run(job, "--set", "simulation.seeded_noise=true"))
    assert 0.002 < abs(found - reference(federation, 3).cluster_centers_).max() < 0.1


def test_a_resumed_run_has_the_bytes_of_an_uninterrupted_one(federation):
    job = job_file(federation)
    early = centres(run(job, "--set", "rounds=1")).copy()
    resumed, whole = run(job, "--resume"), run(job, out="whole")
    assert (resumed / "model.safetensors").read_bytes() == (whole / "model.safetensors").read_bytes()
    assert abs(centres(whole) - early).max() > 0.01


def test_predictions_are_the_clusters_of_scikit_learn_and_need_no_label(federation):
    folder, table = run(from_start(federation)), federation.folder / "new.csv"
    fitted, points = reference(federation, 3), scaled(federation, "a")
    pd.read_csv(federation.table("a")).drop(columns="sick").to_csv(table, index=False)
    found = pd.read_csv(io.StringIO(succeed("predict", folder, table).out))
    assert found["prediction"].tolist() == fitted.predict(points).tolist()
    assert found["squared_distance"].to_numpy() == pytest.approx(fitted.transform(points).min(1) ** 2, abs=1e-8)


def test_a_table_with_no_label_is_clustered_but_cannot_train_a_network(federation):
    for name in NAMES:
        pd.read_csv(federation.table(name)).drop(columns="sick").to_csv(federation.table(name), index=False)
    app = {"name": "tabular", "columns": COLUMNS, "test_fraction": 0}
    job = job_file(federation, start="start.safetensors", app=app)
    folder = run(job)
    assert centres(folder) == pytest.approx(reference(federation, 3).cluster_centers_, abs=1e-9)
    assert len(succeed("predict", folder, federation.table("a")).out.splitlines()) == 401
    assert "app.label: is required" in fedcore("check", job, "--set", "algorithm.name=sgd").err


def test_the_check_and_the_report_speak_of_sums_and_not_of_a_network_or_the_label(federation):
    job = job_file(federation, privacy={"epsilon": 3})
    told = " ".join(succeed("check", job).out.split()), report(run(job))
    for text in told:
        assert "at most 3 rounds, 9 counts and sums over the training rows, which give the size and mean" in text
        assert not OF_NETWORKS.findall(text)
    assert "Centres" in told[1] and "the server uses their sum to update the model" in told[1]


def test_the_report_of_a_network_on_the_same_table_still_speaks_of_both(federation):
    text = report(run(federation.job_file(app=APP, rounds=1)))
    assert "one model of “sick”" in text and "each client trains the shared model a little" in text


def test_a_run_that_converges_shows_no_round_that_it_did_not_do(federation, tmp_path):
    job = from_start(federation, rounds=19, algorithm={"name": "converging"})
    result, fitted = succeed("simulate", job, "--out", tmp_path / "run"), reference(federation, 19)
    assert result.err.splitlines()[-2:] == [f"Round {fitted.n_iter_}/19", "Finished"]
    assert centres(tmp_path / "run") == pytest.approx(fitted.cluster_centers_, abs=1e-9)


def test_it_passes_the_check_and_one_that_draws_in_update_is_told_so(federation):
    job = Job.load(job_file(federation, rounds=2))
    check_algorithm(job)
    with pytest.raises(InputError, match="random numbers outside `init`"):
        check_algorithm(job.model_copy(update={"algorithm": Jittery()}))


def test_the_list_keeps_an_option_without_a_description_on_one_line():
    assert "k = 3" in succeed("list").out


def test_deployed_equals_simulated_and_the_approval_says_what_is_asked(federation, caplog):
    caplog.set_level(logging.INFO, "fedcore")
    job = job_file(federation)
    federation.enrol(*NAMES)
    server, clients = federation.serve(Job.load(job), "deployed"), federation.attend(*NAMES)
    summary = server.result()
    for client in clients:
        client.result()
    approvals = [message for message in caplog.messages if "What would leave" in message]
    assert len(approvals) == 3
    for text in approvals:
        assert "which give the size and mean of each cluster" in text and not OF_NETWORKS.findall(text)
    simulated = (run(job) / "model.safetensors").read_bytes()
    assert (federation.folder / "deployed/model.safetensors").read_bytes() == simulated
    assert [federation.models(name) for name in NAMES] == [[simulated]] * 3
    assert summary["metrics"] == simulate(Job.load(job)).metrics
