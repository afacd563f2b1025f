"""Under DP a model's outputs are still risks. Each is compared with the true risks of made-up patients."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit, softmax

from fedcore import Job, simulate
from fedcore.api import Tuning
from fedcore_clients.tabular import Tabular
from tests.support.worker import ONE_FULL_STEP, Rig, examples_of, flat

COLUMNS = {name: {"min": -4, "max": 4} for name in "abc"}


@pytest.fixture
def train(save):
    """Gives the model's outputs for the rows that it was trained on."""

    def train(inputs, outcomes, noise="distributed", columns=None, **app):
        table = pd.DataFrame(inputs, columns=list(COLUMNS)).assign(**outcomes)
        job = Job(
            app={"name": "tabular", "label": "y", "columns": COLUMNS | (columns or {}), "test_fraction": 0, **app},
            privacy={"epsilon": 3, "noise": noise},
            simulation={"data": save(table), "clients": 3, "seeded_noise": True, "masks": False},
        )
        return simulate(job).model(torch.tensor(inputs).float()).detach().double().numpy()

    return train


def patients(rows, strength=1.0):
    random = np.random.default_rng(0)
    inputs = random.normal(size=(rows, 3))
    return random, inputs, inputs @ [0.9, -0.6, 0.0] * strength


@pytest.mark.parametrize(
    ("bias", "strength", "options"),
    [(-3, 1, {}), (-3, 1, {"noise": "local"}), (3, 1, {}), (-0.4, 0.5, {}), (-3, 1, {"hidden": [8]})],
    ids=["rare", "local noise", "nearly all", "common and weak", "an MLP"],
)
def test_binary_risks_are_calibrated(train, bias, strength, options):
    random, inputs, score = patients(6000, strength)
    outcomes = random.random(len(score)) < expit(score + bias)
    logits = train(inputs, {"y": outcomes.astype(int)}, **options)[:, 0]
    assert 0.8 < np.polyfit(logits, score, 1)[0] < 1.25
    assert expit(logits).mean() == pytest.approx(outcomes.mean(), abs=0.012)


def test_each_class_has_calibrated_risks(train):
    random, inputs, score = patients(6000)
    truth = np.column_stack([0 * score, score - 2, inputs[:, 2] - 2.5])
    classes = (truth + random.gumbel(size=truth.shape)).argmax(1)
    logits = train(inputs, {"y": classes}, columns={"y": {"values": [0, 1, 2]}}, objective="multiclass")
    assert all(0.8 < np.polyfit(logits[:, each] - logits[:, 0], truth[:, each], 1)[0] < 1.25 for each in (1, 2))
    assert softmax(logits, 1).mean(0) == pytest.approx(np.bincount(classes) / len(classes), abs=0.012)


def test_the_hazards_of_a_rare_event_are_calibrated(train):
    random, inputs, score = patients(6000)
    waits, ends = 1000 * random.exponential(size=len(score)) / np.exp(score), random.uniform(0, 100, len(score))
    outcomes, time = {"y": (waits < ends).astype(int), "t": np.minimum(waits, ends)}, {"t": {"min": 0, "max": 100}}
    risks = train(inputs, outcomes, columns=time, objective="survival", time="t")[:, 0]
    assert 0.8 < np.polyfit(risks, score, 1)[0] < 1.25


@pytest.mark.parametrize("options", [{}, {"hidden": [4]}, {"objective": "multiclass"}])
def test_clipping_leaves_no_gradient_on_average_where_the_risk_is_right(options):
    classes = 3 if "objective" in options else 2
    app = Tabular(label="y", columns=COLUMNS | {"y": {"values": list(range(classes))}}, **options)
    rig, row = Rig(app, privacy={"clip": 0.5}, train=ONE_FULL_STEP), torch.tensor([[3.0, -2.0, 1.0]])
    rig.start["output.bias"] = torch.tensor([0.0, -1.0, -3.0])[-len(rig.start["output.bias"]) :]
    rig.workspace.weights.load(rig.start)
    logits = rig.workspace.model(row).detach()[0].double()
    risks = logits.softmax(0) if classes == 3 else torch.cat([-logits, logits]).sigmoid()

    def on_average(tuning):
        each = [rig.before_noise(examples_of(row, torch.tensor([y])), tuning=tuning) for y in range(classes)]
        return float((risks @ torch.stack(list(map(flat, each)))).norm())

    assert on_average(Tuning()) < 1e-5 and on_average(None) > 0.01
