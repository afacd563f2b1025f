"""SCAFFOLD and FedNova against their papers, in NumPy, on least squares with clients that disagree."""

import numpy as np
import pytest
import torch

from fedcore import simulate
from fedcore.api import InputError
from fedcore.report import writing
from fedcore.server.updates import ServerUpdate
from fedcore.training.weights import build_model
from fedcore_strategies import FedAvg, FedNova, Scaffold
from tests.support.toy import WIDTH, Toy, toy_job

LR = 0.05
UNEQUAL = (8, 24, 40, 16, 32, 8)
CHURN = {"cohort": {"size": 5}, "simulation": {"dropout": 0.15}}


class Client:
    """It has copies of 8 examples, so its loss is a quadratic with a curvature and a minimum of its own."""

    def __init__(self, number, rows):
        draw = np.random.default_rng(number)
        inputs = draw.normal(size=(8, WIDTH)) * draw.uniform(0.5, 2, WIDTH)
        self.rows, self.inputs, self.targets = rows, np.c_[inputs, np.ones(8)], inputs @ draw.normal(size=WIDTH)

    def gradient(self, x):
        return self.inputs.T @ (self.inputs @ x - self.targets) / 8

    def tensors(self):
        """Each row holds all 8 examples, so that any batch gives the whole gradient."""
        inputs, targets = (torch.tensor(part, dtype=torch.float32) for part in (self.inputs[:, :-1], self.targets))
        return {"inputs": inputs.repeat(self.rows, 1, 1), "targets": targets.repeat(self.rows, 1)}


class Quadratic(Toy):
    test_fraction: float = 0

    def loss(self, outputs, targets):
        return ((outputs[..., 0] - targets) ** 2).mean(dim=1) / 2


def flat(model):
    return torch.cat([model.weight[0], model.bias]).detach().double().numpy()


START = flat(build_model(Quadratic(), 0))


def clients_of(sizes):
    return [Client(number, rows) for number, rows in enumerate(sizes)]


def job_of(folder, clients, strategy, method="mean", train=None, **options):
    options |= {"app": Quadratic(), "train": {"lr": LR, "batch_size": 8} | (train or {}), "strategy": strategy}
    return toy_job(folder, [client.tensors() for client in clients], aggregation={"method": method}, **options)


def descend(client, x, steps, rho, shift=0.0):
    """Heavy-ball steps. Returns the end, the gradients on the way, and how much of each went into the change."""
    velocity, gradients, a = 0, [], np.zeros(0)
    for _ in range(steps):
        gradients.append(client.gradient(x))
        velocity = rho * velocity + gradients[-1] + shift
        x, a = x - LR * velocity, np.r_[a, 0] + rho ** np.arange(len(a), -1, -1)
    return x, np.array(gradients), a


def optimum(clients):
    roots = [np.sqrt(client.rows) for client in clients]
    inputs = np.concatenate([root * client.inputs for root, client in zip(roots, clients, strict=True)])
    return np.linalg.lstsq(inputs, np.concatenate([r * c.targets for r, c in zip(roots, clients, strict=True)]))[0]


@pytest.fixture
def counted(monkeypatch):
    """The numbers of the clients in each update that the server took, which no run's history names."""
    cohorts, take = [], ServerUpdate.take

    def spy(update, clause, opened):
        if clause.trains:
            cohorts.append([int(name[1:]) for name in opened.survivors])
        take(update, clause, opened)

    monkeypatch.setattr(ServerUpdate, "take", spy)
    monkeypatch.setattr(writing, "write_report", lambda run: None)
    return cohorts


def with_churn_and_a_resume(folder, clients, strategy, method, rho, counted):
    for rounds in (2, 5):
        job = job_of(folder, clients, strategy, method, {"momentum": rho}, rounds=rounds, **CHURN)
        run = simulate(job, out=folder / "run", resume=rounds > 2)
    assert min(map(len, counted)) < 5, "Nobody dropped out."
    return flat(run.model)


def test_scaffold_is_algorithm_1_with_option_ii(tmp_path):
    clients, x, c, c_i = clients_of([8] * 3), START, 0, [0] * 3
    for _ in range(4):
        y = [descend(client, x, 5, 0, c - mine)[0] for client, mine in zip(clients, c_i, strict=True)]
        new = [mine - c + (x - end) / (5 * LR) for mine, end in zip(c_i, y, strict=True)]
        c = c + np.mean([after - before for after, before in zip(new, c_i, strict=True)], axis=0)
        x, c_i = x + 0.8 * (np.mean(y, axis=0) - x), new
    run = simulate(job_of(tmp_path, clients, Scaffold(lr=0.8), train={"steps": 5}, rounds=4))
    np.testing.assert_allclose(flat(run.model), x, atol=1e-5)


@pytest.mark.parametrize(("method", "rho"), [("secure", 0.9), ("mean", 0.0)])
def test_scaffold_keeps_c_at_the_mean_of_each_clients_mean_gradient(tmp_path, counted, method, rho):
    clients = clients_of(UNEQUAL)
    found = with_churn_and_a_resume(tmp_path, clients, Scaffold(), method, rho, counted)
    x, c_i = START, {}
    for cohort in counted:
        c = np.average(list(c_i.values()), axis=0, weights=[UNEQUAL[i] for i in c_i]) if c_i else 0
        ends = []
        for i in cohort:
            y, gradients, a = descend(clients[i], x, UNEQUAL[i] // 8, rho, c - c_i.get(i, c))
            ends.append(y)
            c_i[i] = a @ gradients / a.sum()
        x = np.average(ends, axis=0, weights=[UNEQUAL[i] for i in cohort])
    np.testing.assert_allclose(found, x, atol=1e-5)


@pytest.mark.parametrize(("method", "rho", "tau_eff"), [("secure", 0.9, None), ("mean", 0.0, None), ("mean", 0.5, 3)])
def test_fednova_steps_along_the_mean_normalised_gradient(tmp_path, counted, method, rho, tau_eff):
    clients = clients_of(UNEQUAL)
    found = with_churn_and_a_resume(tmp_path, clients, FedNova(tau_eff=tau_eff), method, rho, counted)
    x = START
    for cohort in counted:
        p = np.array([UNEQUAL[i] for i in cohort]) / sum(UNEQUAL[i] for i in cohort)
        paths = [descend(clients[i], x, UNEQUAL[i] // 8, rho)[1:] for i in cohort]
        d = np.array([a @ gradients / a.sum() for gradients, a in paths])
        x = x - (tau_eff or p @ [a.sum() for _, a in paths]) * LR * p @ d
    np.testing.assert_allclose(found, x, atol=1e-5)


def test_scaffold_reaches_the_pooled_optimum_where_fedavg_drifts(tmp_path):
    clients = clients_of(UNEQUAL[:4])
    options = {"train": {"steps": 4, "momentum": 0.5}, "cohort": {"size": 3}, "rounds": 25}
    scaffold, fedavg = (
        np.linalg.norm(flat(simulate(job_of(tmp_path, clients, strategy, **options)).model) - optimum(clients))
        for strategy in (Scaffold(), FedAvg())
    )
    assert scaffold < 0.01 and fedavg > 0.2


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"privacy": {"unit": "client"}}, "client-level DP clips it"),
        ({"train": {"optimizer": "adam"}}, "only SGD allows"),
        ({"aggregation": {"method": "median"}}, "Scaffold.*median"),
    ],
)
def test_scaffold_is_refused_where_c_would_not_be_the_mean_gradient(tmp_path, options, reason):
    with pytest.raises(InputError, match=reason):
        simulate(toy_job(tmp_path, strategy=Scaffold(), **options))
