import numpy as np
import pandas as pd
import pytest
import torch
from pydantic import ValidationError
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import recall_score

from fedcore import Job, simulate
from fedcore_clients.tabular import Tabular


@pytest.mark.parametrize("option", [{"hidden": [8]}, {"class_weights": "balanced"}])
def test_an_algorithm_that_trains_no_network_refuses_its_options(option):
    job = {"app": {"name": "tabular", "label": "y", "columns": {"x": {}}} | option, "algorithm": {"name": "glm"}}
    with pytest.raises(ValidationError, match=rf"app.{next(iter(option))}\s.*Glm has a model of its own. Remove it"):
        Job(**job)
    assert Job(**job, task="stats")


@pytest.mark.parametrize(
    ("weights", "privacy"), [("balanced", None), ([1, 5], None), ("balanced", {"epsilon": 3}), ([1, 5], {"epsilon": 3})]
)
def test_weights_find_a_rare_outcome_as_scikit_learns_do(save, weights, privacy):
    random = np.random.default_rng(0)
    x = random.normal(size=(1500, 1))
    y = (random.random(1500) < 1 / (1 + np.exp(3.3 - 1.5 * x[:, 0]))).astype(int)
    path = save(pd.DataFrame({"x": x[:, 0], "y": y}))
    job = Job(
        rounds=15,
        app={"name": "tabular", "label": "y", "columns": {"x": {"min": -4, "max": 4}}, "class_weights": weights},
        privacy=privacy,
        aggregation={"method": "mean"},
        evaluation={"every": 15},
        simulation={"data": path, "clients": 3, "seeded_noise": True},
    )
    run = simulate(job)
    found = np.array(job.app.predict(run.model, path)[0]["prediction"]) > 0.5
    reference = LogisticRegression(class_weight=weights if weights == "balanced" else dict(enumerate(weights))).fit(
        x, y
    )
    assert recall_score(y, found) == pytest.approx(recall_score(y, reference.predict(x)), abs=0.2 if privacy else 0.08)
    assert any("not risks" in exhibit["note"] for exhibit in run.exhibits)


def test_weights_change_the_training_loss_and_no_metric(add_up):
    options = {"label": "y", "objective": "multiclass", "columns": {"x": {}, "y": {"values": [0, 1, 2]}}}
    plain, weighted = Tabular(**options), Tabular(**options, class_weights="balanced")
    logits, targets = torch.randn(8, 3, generator=torch.Generator().manual_seed(0)), torch.tensor([0] * 5 + [1, 1, 2])
    model = weighted.model()
    model.load_state_dict(weighted.prepare(add_up(weighted.statistics(False), logits[:, :1], targets)), strict=False)
    outputs, weights = model.head(logits), torch.tensor([8 / 15, 8 / 6, 8 / 3])
    expected = torch.nn.functional.cross_entropy(logits, targets, weight=weights, reduction="none")
    torch.testing.assert_close(weighted.loss(outputs, targets), expected)
    scores = plain.summarize(add_up(plain.metrics(False), logits, targets))
    assert weighted.summarize(add_up(weighted.metrics(False), outputs, targets)) == scores


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"class_weights": "even"}, 'write "balanced"'),
        ({"class_weights": [1, 0]}, 'write "balanced"'),
        ({"class_weights": [1, 2, 3]}, "Give 2"),
        ({"class_weights": [1, 2, 3], "objective": "multiclass"}, "List the classes"),
        ({"class_weights": "balanced", "objective": "regression"}, "Remove it"),
    ],
)
def test_weights_that_cannot_apply_are_refused(options, advice):
    with pytest.raises(ValidationError, match=advice):
        Tabular(label="y", columns={"x": {}}, **options)
