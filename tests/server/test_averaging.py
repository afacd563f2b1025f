"""Each kind of tensor, and each kind of client that spoils a mean."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from fedcore import Strategy, simulate
from fedcore.api import RunError
from fedcore.training.weights import build_model
from fedcore_strategies import FedAdam
from tests.support.toy import WIDTH, Toy, toy_job, toy_rows

PAIR = {"min_size": 2, "colluders": 0}


class Normed(Toy):
    def model(self):
        # With this momentum the running statistics are those of the last batch.
        model = nn.Sequential(nn.BatchNorm1d(WIDTH, momentum=1.0), nn.Linear(WIDTH, 1))
        model.register_buffer("mask", torch.tensor([0.0, -torch.inf]))
        model.register_buffer("flags", torch.tensor([True, False]))
        return model


def constant(value, rows):
    return {"inputs": torch.full((rows, WIDTH), value), "targets": torch.ones(rows)}


def poisoned(rows=30):
    return toy_rows(rows, 9) | {"targets": torch.full((rows,), torch.nan)}


def assert_same(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("method", ["secure", "mean"])
def test_buffers_are_a_plain_weighted_mean_that_bypasses_the_server_optimiser(tmp_path, method):
    options = {"app": Normed(test_fraction=0), "strategy": FedAdam(lr=2.0), "aggregation": {"method": method}}
    job = toy_job(tmp_path, [constant(0.0, 8), constant(4.0, 24)], rounds=1, cohort=PAIR, **options)
    norm = simulate(job).model[0]
    assert norm.running_mean.tolist() == [3.0] * WIDTH
    assert norm.running_var.tolist() == [0.0] * WIDTH


def test_integer_bool_and_infinite_buffers_keep_their_type_and_value(tmp_path):
    simulate(toy_job(tmp_path, app=Normed(), strategy=FedAdam()), out=tmp_path / "run")
    saved = load_file(tmp_path / "run/model.safetensors")
    assert saved["0.num_batches_tracked"].dtype == torch.int64
    assert (saved["flags"].dtype, saved["flags"].tolist()) == (torch.bool, [True, False])
    assert saved["mask"].tolist() == [0.0, -torch.inf]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("hidden", [0, 100])
def test_a_model_learns_and_keeps_its_dtype(tmp_path, dtype, hidden):
    class Typed(Toy):
        def model(self):
            return super().model().to(dtype)

    clients = [rows | {"inputs": rows["inputs"].to(dtype)} for rows in (toy_rows(60, seed) for seed in range(3))]
    job = toy_job(tmp_path, clients, app=Typed(hidden=hidden), strategy=FedAdam(), train={"lr": 0.02})
    run = simulate(job, out=tmp_path / "run")
    assert {tensor.dtype for tensor in load_file(tmp_path / "run/model.safetensors").values()} == {dtype}
    assert run.metrics["loss"] < run.history[0]["metrics"]["loss"]


def test_a_strategy_sees_a_tied_tensor_once_and_a_frozen_one_never(tmp_path):
    class Tied(Toy):
        def model(self):
            model = nn.Sequential(*(nn.Linear(WIDTH, width, bias=False) for width in (WIDTH, WIDTH, 1)))
            model[1].weight = model[0].weight
            model[2].requires_grad_(False)
            return model

    seen = set()

    class Watching(Strategy):
        def update(self, params, state, aggregate):
            seen.update(params, aggregate.mean["delta"])
            return super().update(params, state, aggregate)

    job = toy_job(tmp_path, app=Tied(), strategy=Watching(), train={"weight_decay": 0.1})
    model, first = simulate(job, out=tmp_path / "run").model, build_model(job.app, job.seed)
    assert seen == {"0.weight"}
    assert model[0].weight is model[1].weight
    assert not torch.equal(model[0].weight, first[0].weight)
    assert torch.equal(model[2].weight, first[2].weight)
    first.load_state_dict(load_file(tmp_path / "run/model.safetensors"))
    assert_same(first, model)


@pytest.mark.parametrize(("client", "reason"), [(0, "no_rows"), (poisoned(), "not_finite")])
def test_an_empty_or_nan_client_is_named_and_changes_nothing(tmp_path, caplog, client, reason):
    without = simulate(toy_job(tmp_path, [40, 60, 50]))
    with caplog.at_level("INFO", "fedcore"):
        run = simulate(toy_job(tmp_path, [40, 60, 50, client]))
    assert [line["left_out"] for line in run.history] == [{"c3": reason}] * 3
    assert "without c3" in caplog.text
    torch.testing.assert_close(run.model.state_dict(), without.model.state_dict())


@pytest.mark.parametrize("hidden", [0, 100])
def test_a_zero_update_leaves_the_model_as_it_was(tmp_path, hidden):
    class Flat(Toy):
        def loss(self, outputs, targets):
            return outputs[:, 0] * 0

    job = toy_job(tmp_path, app=Flat(hidden=hidden), strategy=FedAdam())
    assert_same(simulate(job).model, build_model(job.app, job.seed))


@pytest.mark.parametrize("method", ["secure", "mean"])
def test_a_lone_survivor_never_becomes_the_model(tmp_path, method):
    job = toy_job(tmp_path, [40, poisoned(), poisoned()], aggregation={"method": method}, cohort={"retries": 2})
    with pytest.raises(RunError, match="c1, c2"):
        simulate(job, out=tmp_path / "run")
    assert not (tmp_path / "run/model.safetensors").exists()


def test_the_order_in_which_clients_are_listed_changes_no_bit(tmp_path):
    job = toy_job(tmp_path, app=Toy(hidden=100))
    backwards = job.simulation.model_copy(update={"files": dict(reversed(job.simulation.files.items()))})
    assert_same(simulate(job).model, simulate(job.model_copy(update={"simulation": backwards})).model)


def test_the_loss_is_that_of_the_pooled_rows_and_not_the_mean_of_the_clients(tmp_path):
    run = simulate(toy_job(tmp_path, [20, 50, 400]), baselines=True)
    assert run.metrics["loss"] == pytest.approx(run.summary["baselines"]["federated"]["loss"], rel=1e-6)
