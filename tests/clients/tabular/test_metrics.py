import numpy as np
import pytest
import torch
from sklearn import metrics

from fedcore_clients.tabular import Tabular


def app(objective, **label):
    return Tabular(label="y", objective=objective, columns={"x": {}, "y": label})


def scored(scale=1.0, shift=0.0, rows=3000):
    random = np.random.default_rng(0)
    logits = random.normal(shift, 1.5, rows)
    targets = random.random(rows) < 1 / (1 + np.exp(-logits))
    return torch.tensor(logits * scale).float()[:, None], torch.tensor(targets).long()


@pytest.mark.parametrize("scale", [0.01, 1.0, 4.0])
def test_binary_scores_equal_scikit_learns(add_up, scale):
    binary, (logits, targets) = app("binary"), scored(scale)
    logits[:20] = 0
    scores = binary.summarize(add_up(binary.metrics(False), logits, targets))
    assert list(scores) == ["auroc", "auprc", "accuracy", "loss"]
    assert scores["auprc"] == pytest.approx(metrics.average_precision_score(targets, logits), abs=3e-3)
    assert scores["auroc"] == pytest.approx(metrics.roc_auc_score(targets, logits), abs=1e-4)
    assert scores["accuracy"] == pytest.approx(metrics.accuracy_score(targets, logits > 0))
    assert scores["loss"] == pytest.approx(metrics.log_loss(targets, logits.double().sigmoid()))


@pytest.mark.parametrize("shift", [0.0, -3.0])
def test_private_auroc_is_right_on_average(add_up, shift):
    binary, (logits, targets) = app("binary"), scored(shift=shift)
    draws = [binary.summarize(add_up(binary.metrics(True), logits, targets, 15, seed))["auroc"] for seed in range(200)]
    assert np.mean(draws) == pytest.approx(metrics.roc_auc_score(targets, logits), abs=0.02)


def test_scores_stay_in_range_under_overwhelming_noise(add_up):
    binary, batch = app("binary"), scored(rows=20)
    for seed in range(50):
        scores = binary.summarize(add_up(binary.metrics(True), *batch, 100, seed))
        assert scores.pop("loss") >= 0
        assert all(0 <= score <= 1 for score in scores.values())


def test_undefined_scores_are_left_out(add_up):
    binary, regression = app("binary"), app("regression")
    assert "auroc" not in binary.summarize(add_up(binary.metrics(False), torch.ones(5, 1), torch.ones(5).long()))
    assert "r2" not in regression.summarize(add_up(regression.metrics(False), torch.ones(5, 3), torch.full((5,), 0.3)))


def test_multiclass_scores_equal_scikit_learns(add_up):
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(2000, 4, generator=generator)
    chances = logits.double().softmax(1)
    targets = chances.multinomial(1, generator=generator)[:, 0]
    multiclass = app("multiclass", values=[0, 1, 2, 3])
    expected = {
        "accuracy": metrics.accuracy_score(targets, logits.argmax(1)),
        "auroc": metrics.roc_auc_score(targets, chances, multi_class="ovr"),
        "loss": metrics.log_loss(targets, chances),
    }
    assert multiclass.summarize(add_up(multiclass.metrics(False), logits, targets)) == pytest.approx(expected, abs=1e-4)
    del expected["auroc"]
    assert multiclass.summarize(add_up(multiclass.metrics(True), logits, targets)) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("noise", [0.0, 1e-9])
@pytest.mark.parametrize(("mean", "scale"), [(0, 1e-3), (1e6, 1e2), (1e6, 1e6)])
def test_regression_scores_equal_scikit_learns(add_up, mean, scale, noise):
    regression = app("regression", min=mean - 6 * scale, max=mean + 6 * scale)
    standard = torch.randn(2, 1000, generator=torch.Generator().manual_seed(0))
    outputs, targets = regression.model().head(standard[0, :, None] / 2), mean + scale * standard.sum(0)
    scores = regression.summarize(add_up(regression.metrics(noise > 0), outputs, targets, noise))
    pair = targets.double(), outputs[:, 0].double()
    expected = [metrics.root_mean_squared_error(*pair), metrics.mean_absolute_error(*pair), metrics.r2_score(*pair)]
    assert list(scores.items())[:3] == list(zip(["rmse", "mae", "r2"], map(pytest.approx, expected), strict=True))
