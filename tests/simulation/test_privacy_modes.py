from unittest import mock

import pytest
import torch

import fedcore.simulation.run
from fedcore import simulate
from fedcore.storage.journal import Progress
from fedcore.training.weights import build_model
from fedcore.trusted.privacy.noise import Noise
from fedcore_strategies.fedprox import FedProx
from tests.support.noisy import MODES
from tests.support.toy import Toy, toy_job, toy_rows

SEEDED = {"seeded_noise": True}
ROWS = (40, 60, 50)


class Interrupt(Progress):
    def __init__(self, round):
        self._round = round

    def rounds(self, done, total, line):
        if done == self._round:
            raise KeyboardInterrupt


@pytest.fixture
def no_noise():
    with mock.patch.object(Noise, "skellam", lambda self, shape, variance: torch.zeros(shape)):
        yield


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


@pytest.mark.parametrize(
    ("train", "optimizer"),
    [
        ({"lr": 0.3}, torch.optim.SGD),
        ({"lr": 0.3, "momentum": 0.9, "weight_decay": 0.1}, torch.optim.SGD),
        ({"lr": 0.05, "weight_decay": 0.1}, torch.optim.Adam),
    ],
)
def test_the_servers_steps_are_torchs_on_the_pooled_clipped_gradients(tmp_path, no_noise, train, optimizer):
    app, privacy = Toy(test_fraction=0), {"noise": "distributed", "epsilon": 8, "clip": 2.0}
    options = train | {"optimizer": optimizer.__name__.lower()}
    job = toy_job(tmp_path, ROWS, rounds=4, app=app, train=options, privacy=privacy, strategy=FedProx(mu=5))
    clients = [toy_rows(count, seed) for seed, count in enumerate(ROWS)]
    inputs, targets = (torch.cat([client[key] for client in clients]) for key in ("inputs", "targets"))
    model = build_model(app, job.seed)
    steps = optimizer(model.parameters(), **train)
    for _ in range(4):
        rows = (model(inputs).detach() - targets[:, None]) * torch.cat([inputs, torch.ones(len(inputs), 1)], dim=1)
        mean = (rows * (2 / rows.norm(dim=1, keepdim=True)).clamp(max=1)).mean(dim=0)
        model.weight.grad, model.bias.grad = mean[None, :4], mean[4:]
        steps.step()
    torch.testing.assert_close(weights(simulate(job).model), weights(model), atol=1e-4, rtol=0)


@pytest.mark.parametrize("strategy", ["fedavg", "fedavgm", "fedprox", "fedadam", "fedyogi", "fedadagrad", "fednova"])
def test_every_strategy_under_client_level_dp_is_itself_but_for_the_noise(tmp_path, no_noise, strategy):
    # With equal clients, equal weights are the usual ones.
    own = {"tau_eff": 1.5} if strategy == "fednova" else {}
    options = {"app": Toy(test_fraction=0), "strategy": {"name": strategy} | own}
    plain = simulate(toy_job(tmp_path, [40] * 3, **options))
    for noise in ("distributed", "central"):
        privacy = {"unit": "client", "noise": noise, "clip": 1.5, "clip_quantile": 0}
        private = simulate(toy_job(tmp_path, [40] * 3, privacy=privacy, **options))
        torch.testing.assert_close(weights(private.model), weights(plain.model), atol=2e-3, rtol=0)


@pytest.mark.parametrize("noise", ["distributed", "central"])
def test_the_server_optimiser_gets_the_noisy_mean(tmp_path, noise):
    # One step of Adagrad without momentum moves no weight by more than its rate, however much noise it is given.
    strategy = {"name": "fedadagrad", "lr": 0.1, "beta1": 0}
    privacy = {"unit": "client", "noise": noise, "epsilon": 0.1}
    job = toy_job(tmp_path, ROWS, rounds=1, app=Toy(hidden=20), strategy=strategy, privacy=privacy, simulation=SEEDED)
    moved = (weights(simulate(job).model) - weights(build_model(job.app, job.seed))).abs()
    assert moved.max() <= 0.1 + 1e-6 and moved.median() > 0.099


@pytest.mark.parametrize(("first", "growth"), [(1e-4, 1.105), (100.0, 0.905)])
def test_the_clip_moves_toward_the_updates(tmp_path, no_noise, first, growth):
    run = simulate(toy_job(tmp_path, ROWS, privacy={"unit": "client", "clip": first}))
    assert [line["clip"] for line in run.history] == pytest.approx([first * growth**n for n in range(3)], rel=1e-3)


@pytest.mark.parametrize(("unit", "noise"), [*MODES, ("record", "local")])
def test_a_budget_that_runs_out_stops_the_run_and_keeps_its_model(tmp_path, unit, noise):
    privacy = {"unit": unit, "noise": noise, "max_rounds": 2}
    job, out = toy_job(tmp_path, ROWS, rounds=9, privacy=privacy, simulation=SEEDED), tmp_path / "run"
    run = simulate(job, out=out)
    assert [run.summary[key] for key in ("status", "rounds", "budget_ran_out")] == ["completed", 2, True]
    assert run.metrics and 0.999 < run.summary["privacy"]["epsilon"] <= 1
    assert (out / "report.html").exists()
    unbroken = simulate(toy_job(tmp_path, ROWS, rounds=2, privacy=privacy, simulation=SEEDED))
    assert torch.equal(weights(run.model), weights(unbroken.model))
    again = simulate(job, out=out, resume=True)
    assert again.summary == run.summary and torch.equal(weights(again.model), weights(run.model))


@pytest.mark.parametrize(("unit", "noise"), MODES)
def test_a_resumed_run_keeps_its_turns_its_clip_and_its_optimiser(tmp_path, unit, noise):
    job = toy_job(
        tmp_path,
        [30] * 6,
        rounds=4,
        train={"optimizer": "adam"},
        cohort={"size": 3},
        privacy={"unit": unit, "noise": noise},
        simulation=SEEDED,
    )
    with mock.patch.object(fedcore.simulation.run, "reporting"):
        with pytest.raises(KeyboardInterrupt):
            fedcore.simulation.run.run(job, tmp_path / "run", False, False, Interrupt(1))
        resumed, unbroken = simulate(job, out=tmp_path / "run", resume=True), simulate(job)
    assert resumed.history == unbroken.history
    assert torch.equal(weights(resumed.model), weights(unbroken.model))
    assert "max_rounds = 2" in (tmp_path / "run" / "job.toml").read_text()
