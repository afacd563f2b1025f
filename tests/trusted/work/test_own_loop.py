import pytest
import torch
from pydantic import ValidationError
from safetensors.torch import load_file
from torch.utils.data import DataLoader, TensorDataset, default_collate

from fedcore import ClientApp, Job, simulate
from fedcore.api import InputError, Result, Total
from fedcore.simulation import population
from fedcore.training.weights import build_model
from fedcore.trusted.client.effects import Work
from fedcore.trusted.work.worker import Worker
from fedcore.trusted.work.workspace import Workspace
from tests.support.commands import fedcore
from tests.support.toy import Toy, toy_job, toy_rows


def step(model, inputs, targets, lr):
    loss = Toy().loss(model(inputs), targets).mean()
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=lr).step()
    return loss


class OwnFit(Toy):
    def fit(self, model, data, turn):
        return Result(rows=len(data), loss=step(model, *default_collate(list(data)), turn.lr).item(), steps=1)


class OwnData(ClientApp):
    """Its "turns" metric is the number of times that it has been counted."""

    score: float = 0.0

    def model(self):
        return Toy().model()

    def load(self, path):
        return load_file(path)

    def load_part(self, path, index, count):
        return {name: tensor[index::count] for name, tensor in load_file(path).items()}

    def metrics(self, private):
        return {"turns": Total(bound=5.0)}

    def fit(self, model, data, turn):
        step(model, data["inputs"], data["targets"], turn.lr)
        model.bias.requires_grad_(False)
        turns = turn.memory.get("kept", {}).get("turns", torch.tensor(0))
        return Result(rows=len(data["targets"]), memory={"kept": {"turns": turns.add_(1)}})

    def evaluate(self, model, data, turn):
        turns = self.score or turn.memory["kept"]["turns"].item() if turn.memory or self.score else 0
        return Result(rows=len(data["targets"]), loss=1.0, metrics={"turns": turns, "secret": 7})


@pytest.mark.parametrize("strategy", ["fedavg", "fedadam", "fednova"])
def test_an_apps_own_loop_gives_the_model_and_scores_of_fedcores(tmp_path, strategy):
    ours, own = (
        simulate(toy_job(tmp_path, app=app, train={"batch_size": 1000}, strategy={"name": strategy}))
        for app in (Toy(), OwnFit())
    )
    torch.testing.assert_close(own.model.state_dict(), ours.model.state_dict())
    assert own.metrics == pytest.approx(ours.metrics, rel=1e-4)
    assert own.history[-1]["train_loss"] == pytest.approx(ours.history[-1]["train_loss"], rel=1e-4)


def test_an_app_keeps_its_data_unsplit_and_its_memory_across_a_resume_and_only_declared_metrics_leave(tmp_path):
    simulate(toy_job(tmp_path, app=OwnData(), rounds=2), out=tmp_path / "run")
    run = simulate(toy_job(tmp_path, app=OwnData(), rounds=4), out=tmp_path / "run", resume=True)
    ours = simulate(toy_job(tmp_path, app=Toy(test_fraction=0), rounds=4, train={"batch_size": 1000}))
    torch.testing.assert_close(run.model.state_dict(), ours.model.state_dict())
    assert (run.metrics, run.summary["test_rows"], run.history[-1]["train_loss"]) == ({"turns": 4}, 180, None)


def test_an_app_deals_out_its_own_data(tmp_path):
    job = toy_job(tmp_path, [90], app=OwnData())
    job = job.model_copy(update={"simulation": type(job.simulation)(data=tmp_path / "c0.safetensors", clients=3)})
    assert [simulate(job).summary[key] for key in ("clients", "test_rows")] == [3, 90]


def perform(job, task, **options):
    workspace, errors = Workspace(job), []
    worker = Worker(workspace, "c0", population.load(job)["c0"], **options)
    stages = workspace.contract.clauses[task].pipeline.init()
    return worker.perform(Work(task, 1, workspace.weights.shared, {}, None, None, stages), bytes, errors.append)


@pytest.mark.parametrize(("score", "sent"), [(1e9, 5), (-1e9, -5), (2, 2)])
def test_under_client_level_dp_its_update_and_its_scores_are_bounded(tmp_path, score, sent):
    job = toy_job(tmp_path, app=OwnData(score=score), train={"lr": 1000}, privacy={"unit": "client"})
    assert {name: float(total) for name, total in perform(job, "evaluation").values.items()} == {"turns": sent, "": 1}
    update = perform(job, "update")
    assert torch.cat([part.ravel() for name, part in update.values.items() if "delta" in name]).norm() <= 1
    assert update.weight == 1


@pytest.mark.parametrize("task", ["update", "evaluation"])
@pytest.mark.parametrize(("min_rows", "failure"), [(40, None), (41, "no_rows")])
def test_the_policys_fewest_rows_hold_for_data_that_fedcore_cannot_count(tmp_path, task, min_rows, failure):
    assert perform(toy_job(tmp_path, app=OwnData()), task, min_rows=min_rows).failure == failure


class Thaws(OwnFit):
    from_round: int = 1

    def model(self):
        model = super().model()
        model.bias.requires_grad_(False)
        return model

    def fit(self, model, data, turn):
        model.bias.requires_grad_(turn.round >= self.from_round)
        return super().fit(model, data, turn)


def test_a_frozen_parameter_cannot_carry_data_past_the_noise(tmp_path, caplog):
    app = Thaws(from_round=2)
    run = simulate(toy_job(tmp_path, app=app, rounds=2, privacy={"unit": "client"}))
    assert torch.equal(run.model.bias, build_model(app, 0).bias)
    assert "Thaws.fit: changed a frozen parameter" in caplog.text


@pytest.mark.parametrize(
    ("app", "wrap", "words"),
    [(OwnData(), lambda rows: rows, "cannot deal it out"), (Toy(), DataLoader, "^data: this DataLoader is no data")],
)
def test_data_of_the_wrong_kind_is_not_blamed_on_load(app, wrap, words):
    with pytest.raises(InputError, match=words):
        simulate(Job(app=app), data=wrap(TensorDataset(*toy_rows(20, 0).values())))


class ListsLosses(Toy):
    def fit(self, model, data, turn):
        return Result(rows=1, loss=[1.0, 2.0])


class NoResult(Toy):
    def fit(self, model, data, turn):
        return len(data)


class Undeclared(OwnData):
    def metrics(self, private):
        return {"accuracy": Total()}


class NoLoss(ClientApp):
    def model(self):
        return Toy().model()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"app": OwnFit(), "privacy": {}}, "cannot clip each record"),
        ({"app": OwnFit(), "strategy": {"name": "fedprox"}}, "FedProx corrects each step"),
        ({"app": OwnData(), "strategy": {"name": "fednova"}}, "OwnData.fit: gave no `steps`"),
        ({"app": OwnData(), "task": "stats"}, "keeps its data to itself"),
        ({"app": NoResult()}, "NoResult.fit: must return Result"),
        ({"app": ListsLosses()}, "ListsLosses.fit: raised TypeError"),
        ({"app": Thaws()}, "Thaws.fit: changed a frozen parameter"),
        ({"app": Undeclared()}, 'Undeclared.evaluate: gave no "accuracy"'),
        ({"app": NoLoss()}, "NoLoss must define loss"),
    ],
)
def test_what_cannot_work_is_refused_before_training(tmp_path, options, words):
    with pytest.raises((InputError, ValidationError), match=words):
        simulate(toy_job(tmp_path, [toy_rows(20, 0)] * 3, **options))


def test_its_model_is_scored_at_home_by_its_own_hook(tmp_path):
    simulate(toy_job(tmp_path, app=OwnData(score=0.125), rounds=1), out=tmp_path / "run")
    result = fedcore("evaluate", tmp_path / "run", "--data", tmp_path / "c1.safetensors")
    assert (result.status, "On 60 rows" in result.out, "0.125" in result.out) == (0, True, True)
