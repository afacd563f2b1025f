from collections import OrderedDict

import pytest
import torch
from pydantic import ValidationError
from torch import nn

from fedcore import Strategy, simulate
from fedcore.api import InputError
from fedcore.storage.runs import RunFolder
from fedcore.training.weights import build_model
from fedcore.trusted.contract import Contract
from tests.support.toy import WIDTH, Toy, toy_job, toy_rows

FULL_BATCH = {"batch_size": 1000, "lr": 0.1}


class Headed(Toy):
    norm: bool = False

    def model(self):
        middle = nn.BatchNorm1d(3) if self.norm else nn.Identity()
        return nn.Sequential(OrderedDict(body=nn.Linear(WIDTH, 3), norm=middle, head=nn.Linear(3, 1)))


def at_odds(count=60):
    """Clients whose targets have opposite signs, so that no one model suits them."""
    rows = [toy_rows(count, seed) for seed in range(4)]
    return [each | {"targets": each["targets"] * (-1) ** number} for number, each in enumerate(rows)]


def test_a_personal_head_follows_fedper_by_hand(tmp_path):
    app, clients = Headed(test_fraction=0), at_odds()
    run = simulate(toy_job(tmp_path, clients, app=app, train=FULL_BATCH, personal={"layers": ["head"]}))
    models = [build_model(app, 0) for _ in clients]
    for _ in range(3):
        for model, rows in zip(models, clients, strict=True):
            model.zero_grad()
            app.loss(model(rows["inputs"]), rows["targets"]).mean().backward()
            torch.optim.SGD(model.parameters(), lr=0.1).step()
        body = {key: torch.stack([m.body.state_dict()[key] for m in models]).mean(0) for key in ("weight", "bias")}
        for model in models:
            model.body.load_state_dict(body)
    for number, model in enumerate(models):
        torch.testing.assert_close(run.personal_model(f"c{number}").state_dict(), model.state_dict())
    assert torch.equal(run.model.head.weight, build_model(app, 0).head.weight)


def test_personal_tensors_have_no_place_in_an_upload_or_a_strategy(tmp_path):
    class Looks(Strategy):
        def correct(self, grads, params, local):
            assert grads.keys() == params.keys() == local.start.keys() == {"body.weight", "body.bias"}
            return grads

    job = toy_job(tmp_path, app=Headed(norm=True), strategy=Looks(), personal={"layers": ["he*"], "batch_norm": True})
    assert sorted(Contract.of(job).training.pipeline.layout.wide) == [
        "'delta'/body.bias",
        "'delta'/body.weight",
        "loss",
    ]
    run = simulate(job)
    one, other = (run.personal_model(name).norm for name in ("c0", "c1"))
    assert not torch.equal(one.running_mean, other.running_mean) and not torch.equal(one.weight, other.weight)
    assert list(run.metrics) == ["personal_loss"]


@pytest.mark.parametrize(
    ("personal", "privacy"),
    [
        ({"layers": ["head"]}, None),
        ({"layers": ["head"]}, {"epsilon": 100}),
        ({"fine_tune": 3}, None),
        ({"fine_tune": 3}, {"unit": "client", "noise": "central", "epsilon": 1000}),
    ],
)
def test_personal_models_suit_clients_that_no_shared_model_does(tmp_path, personal, privacy):
    options = {"app": Headed(), "privacy": privacy, "simulation": {"seeded_noise": True}}
    options |= {
        "rounds": 5,
        "train": {"lr": 0.4 if privacy == {"epsilon": 100} else 0.1},
        "aggregation": {"method": "mean"},
    }
    shared = simulate(toy_job(tmp_path, at_odds(200), **options)).metrics["loss"]
    scores = simulate(toy_job(tmp_path, at_odds(200), personal=personal, **options)).metrics
    assert scores["personal_loss"] < shared / 2
    if privacy is None and "fine_tune" in personal:
        assert scores["loss"] == shared


def test_personal_models_survive_a_resume_and_are_saved_for_each_client(tmp_path):
    options = {"app": Headed(), "personal": {"layers": ["head"], "fine_tune": 1}}
    whole = simulate(toy_job(tmp_path, at_odds(), rounds=4, **options))
    simulate(toy_job(tmp_path, at_odds(), rounds=2, **options), out=tmp_path / "run")
    simulate(toy_job(tmp_path, at_odds(), rounds=4, **options), out=tmp_path / "run", resume=True)
    _, saved = RunFolder(tmp_path / "run" / "personal" / "c1").read_model()
    torch.testing.assert_close(saved.state_dict(), whole.personal_model("c1").state_dict(), rtol=0, atol=0)
    with pytest.raises(InputError, match="the shared model is not whole"):
        RunFolder(tmp_path / "run").read_model()


def test_no_clients_name_leads_out_of_the_run_folder(tmp_path):
    rows = torch.utils.data.TensorDataset(*toy_rows(20, 0).values())
    job = toy_job(tmp_path, rounds=1, personal={"fine_tune": 1})
    simulate(job, data=dict.fromkeys(["..", "../../a", "/b", ""], rows), out=tmp_path / "run")
    assert {path.parent.parent for path in tmp_path.rglob("personal.safetensors")} == {tmp_path / "run" / "personal"}
    assert len(list(tmp_path.rglob("personal.safetensors"))) == 4


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"personal": {}}, "has no effect"),
        ({"personal": {"layers": ["haed"]}}, 'Did you mean "head"'),
        ({"personal": {"layers": ["*"]}}, "none be shared"),
        ({"personal": {"batch_norm": True}}, "no BatchNorm layer"),
        ({"personal": {"fine_tune": 1}, "privacy": {}}, "fine-tuning adds no noise"),
        ({"personal": {"layers": ["head"]}, "privacy": {"noise": "distributed"}}, "no steps of its own"),
        ({"personal": {"layers": ["head"]}, "evaluation": {"keep": "best"}}, "of the last round only"),
        ({"personal": {"batch_norm": True}, "privacy": {}, "app": Headed(norm=True)}, "mixes the examples"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(tmp_path, options, words):
    with pytest.raises((InputError, ValidationError), match=words):
        simulate(toy_job(tmp_path, **{"app": Headed()} | options))
