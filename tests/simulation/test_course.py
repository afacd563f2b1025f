"""What steers a run: schedules, early stopping, the best model, an earlier model, and the strategy's own choices."""

import pytest
import torch
from pydantic import ValidationError
from safetensors.torch import load_file, save_file
from torch.optim import lr_scheduler

from fedcore import Job, Strategy, simulate
from fedcore.api import InputError, Total
from fedcore.cli.closing import print_closing
from fedcore.simulation.run import run
from fedcore.storage.journal import Progress
from tests.support.toy import Toy, toy_job

PLAIN = {"aggregation": {"method": "mean"}}


class Rates(Strategy):
    def report(self, delta, local):
        return {"delta": delta, "seen": {"lr": torch.tensor(local.lr, dtype=torch.float64)}}, {}

    def measure(self, params, state, aggregate):
        return {"lr": aggregate.mean["seen"]["lr"], "undefined": float("nan")}


class Overshoots(Strategy):
    """Learns for three rounds, and then unlearns."""

    def update(self, params, state, aggregate):
        sign = 1 if aggregate.round <= 3 else -1
        return {name: param + sign * aggregate.mean["delta"][name] for name, param in params.items()}, state


class StopsAfter(Progress):
    def __init__(self, round):
        self._round = round

    def rounds(self, done, total, line):
        if line and done == self._round:
            raise KeyboardInterrupt


def same(one, other):
    return all(torch.equal(tensor, other.state_dict()[name]) for name, tensor in one.state_dict().items())


@pytest.mark.parametrize(
    ("schedule", "reference"),
    [
        ("linear", lambda optimizer: lr_scheduler.LinearLR(optimizer, 1, 0.1, total_iters=4)),
        ("cosine", lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 4, eta_min=0.03)),
        ("exponential", lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.1**0.25)),
    ],
)
def test_a_schedule_gives_torchs_rates_after_its_warm_up(tmp_path, schedule, reference):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.3)
    scheduler, expected = reference(optimizer), [0.1, 0.2]
    for _ in range(5):
        expected += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    train = {"lr": 0.3, "schedule": schedule, "decay_to": 0.1, "warmup": 2}
    history = simulate(toy_job(tmp_path, rounds=7, train=train, strategy=Rates(), **PLAIN)).history
    assert [line["measures"] for line in history] == [{"lr": pytest.approx(rate)} for rate in expected]


@pytest.mark.parametrize("privacy", [None, {"noise": "distributed"}])
def test_the_optimiser_steps_at_the_scheduled_rate(tmp_path, privacy):
    class FirstRoundOnly(Strategy):
        def update(self, params, state, aggregate):
            return super().update(params, state, aggregate) if aggregate.round == 1 else (params, state)

    def model(**train):
        options = {"privacy": privacy, "strategy": FirstRoundOnly(), "simulation": {"seeded_noise": True}}
        return simulate(toy_job(tmp_path, rounds=2, train=train, **options)).model

    assert same(model(lr=0.5, warmup=1), model(lr=0.25))


def test_a_run_with_a_schedule_cannot_be_given_more_rounds(tmp_path):
    options = {"train": {"schedule": "cosine"}, **PLAIN}
    simulate(toy_job(tmp_path, rounds=2, **options), out=tmp_path / "run")
    with pytest.raises(InputError, match="The schedule was chosen for that many"):
        simulate(toy_job(tmp_path, rounds=3, **options), out=tmp_path / "run", resume=True)


@pytest.mark.parametrize("stop", [None, 4, 5])
def test_a_run_stops_early_and_keeps_its_best_model_across_a_resume(tmp_path, stop):
    third = simulate(toy_job(tmp_path, rounds=3, **PLAIN))
    job = toy_job(tmp_path, rounds=20, strategy=Overshoots(), evaluation={"patience": 2, "keep": "best"}, **PLAIN)
    if stop:
        with pytest.raises(KeyboardInterrupt):
            run(job, tmp_path / "run", False, False, StopsAfter(stop))
    result = simulate(job, out=tmp_path / "run", resume=bool(stop), baselines=not stop)
    assert [result.summary[key] for key in ("rounds", "kept_round", "stopped_early")] == [5, 3, True]
    assert same(result.model, third.model) and result.metrics == third.metrics
    assert torch.equal(load_file(tmp_path / "run" / "model.safetensors")["weight"], third.model.weight)
    assert stop or result.summary["baselines"]["federated"] == pytest.approx(third.metrics)


def test_patience_alone_keeps_the_last_model_and_a_score_can_be_one_to_raise(tmp_path):
    result = simulate(toy_job(tmp_path, rounds=20, evaluation={"patience": 2, "maximize": "loss"}, **PLAIN))
    assert (result.summary["rounds"], result.summary["kept_round"]) == (3, None)
    assert result.metrics == result.history[-1]["metrics"]


def test_stopping_early_under_dp_reports_the_whole_epsilon_since_the_data_chose_the_round(tmp_path):
    evaluation = {"patience": 1, "every": 1, "maximize": "loss"}
    options = {"privacy": {"epsilon": 100}, "simulation": {"seeded_noise": True}, **PLAIN}
    result = simulate(toy_job(tmp_path, [300] * 3, rounds=30, evaluation=evaluation, **options))
    assert result.history[-1]["epsilon"] < 50
    assert result.summary["privacy"]["epsilon"] == pytest.approx(100)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"evaluation": {"patience": 1, "minimize": "los"}}, 'Did you mean "loss"'),
        ({"evaluation": {"maximize": "loss"}}, "no effect alone"),
        ({"evaluation": {"keep": "best"}, "privacy": {}}, "Set evaluation.every"),
        ({"evaluation": {"keep": "best"}, "app": Toy(test_fraction=0)}, "no test rows"),
        ({"train": {"warmup": 3}}, "less than the 3 rounds"),
        ({"train": {"decay_to": 0.5}}, "has no effect"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(tmp_path, options, words):
    with pytest.raises((InputError, ValidationError), match=words):
        simulate(toy_job(tmp_path, **options))


class Centred(Toy):
    def statistics(self, private):
        return {"target": Total(lambda inputs, targets: targets)}

    def prepare(self, totals):
        return {"bias": totals.sums["target"] / totals.rows}


def test_two_runs_end_to_end_equal_one_and_the_second_keeps_the_firsts_scale(tmp_path):
    options = {"app": Centred(), "train": {"batch_size": 1000}, **PLAIN}
    simulate(toy_job(tmp_path, rounds=2, **options), out=tmp_path / "first")
    second = simulate(toy_job(tmp_path, rounds=2, start=tmp_path / "first", **options))
    torch.testing.assert_close(second.model.bias, simulate(toy_job(tmp_path, rounds=4, **options)).model.bias)


def test_starting_from_another_run_warns_of_what_does_not_carry_over(tmp_path, caplog):
    simulate(toy_job(tmp_path, rounds=1, seed=1, app=Toy(test_fraction=0.5), **PLAIN), out=tmp_path / "first")
    simulate(toy_job(tmp_path, rounds=1, start=tmp_path / "first", privacy={}, **PLAIN))
    assert all(words in caplog.text for words in ("covers this run alone", "app.test_fraction", "another seed"))


def test_the_closing_lines_say_what_epsilon_leaves_out(tmp_path, caplog, capsys):
    options = {"app": Toy(hidden=2), "rounds": 1, "personal": {"layers": ["2"]}, **PLAIN}
    simulate(toy_job(tmp_path, **options), out=tmp_path / "first")
    privacy = {"unit": "client", "noise": "central"}
    job = toy_job(tmp_path, start=tmp_path / "first", privacy=privacy, **options)
    print_closing(simulate(job).summary, job)
    said = capsys.readouterr().out
    assert "the model that the run started from" in said and "personal models learn without noise" in said
    assert "here they start untrained" in caplog.text


def test_a_servers_job_cannot_name_a_model_on_a_client():
    with pytest.raises(ValidationError, match="cannot name a path on a client"):
        Job.model_validate({"app": Toy(), "start": "model.safetensors"}, context={"folder": None})


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "there is no model at"),
        (b"PK\x03\x04", "not a whole safetensors file"),
        ({"weight": torch.zeros(1, 4)}, 'no tensor "bias"'),
        ({"weight": torch.zeros(2, 4), "bias": torch.zeros(1)}, r'"weight" of the shape \(1, 4\)'),
        ({"weight": torch.zeros(1, 4), "bias": torch.zeros(1), "more": torch.zeros(1)}, 'has a tensor "more"'),
        ({"weight": torch.zeros(1, 4), "bias": torch.full((1,), torch.nan)}, "NaN"),
    ],
)
def test_a_start_that_does_not_fit_is_refused_before_anything_is_written(tmp_path, content, words):
    path = tmp_path / "start.safetensors"
    if content is not None:
        save_file(content, path) if isinstance(content, dict) else path.write_bytes(content)
    with pytest.raises(InputError, match=words):
        simulate(toy_job(tmp_path, start=path), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("privacy", [None, {"epsilon": 10}])
def test_a_strategy_chooses_the_clients(tmp_path, privacy):
    seen = []

    class LongestIdle(Strategy):
        def select(self, pool, state):
            seen.append(dict(pool.last_counted))
            return sorted(pool.clients, key=pool.last_counted.get)[: pool.size]

    simulate(toy_job(tmp_path, [30] * 6, rounds=4, strategy=LongestIdle(), cohort={"size": 3}, privacy=privacy))
    assert list(seen[-2].values()) == [1, 1, 1, 2, 2, 2]
    # Under DP each client has two turns.
    assert list(seen[-1].values()) == ([2, 2, 2] if privacy else [3, 3, 3, 2, 2, 2])


@pytest.mark.parametrize(("chosen", "words"), [(["c0", "c1", "c9"], "chose 'c9'"), (["c0"] * 3, "chose 1 clients")])
def test_a_bad_choice_is_reported_against_the_hook(tmp_path, chosen, words):
    class Picky(Strategy):
        def select(self, pool, state):
            return chosen

    with pytest.raises(InputError, match=f"Picky.select: {words}"):
        simulate(toy_job(tmp_path, strategy=Picky()))
