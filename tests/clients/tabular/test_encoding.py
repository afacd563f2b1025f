import itertools

import numpy as np
import pytest
import torch
from sklearn.preprocessing import StandardScaler

from fedcore.api import Total
from fedcore_clients.tabular import Tabular

APP = Tabular(
    label="y",
    objective="regression",
    columns={
        "a": {"min": 0, "max": 100},
        "kind": {"values": ["p", "q", "r"]},
        "b": {"min": -1e-3, "max": 1e-3},
        "y": {"min": 0, "max": 1e6},
    },
)


@pytest.fixture
def patients():
    random = np.random.default_rng(0)
    kinds = random.choice(3, 4000, p=[0.7, 0.2, 0.1])
    inputs = np.column_stack([random.normal(30, 8, 4000), kinds, random.normal(0, 2e-4, 4000)])
    inputs[random.random(inputs.shape) < 0.1] = np.nan
    return torch.tensor(inputs).float(), torch.tensor(random.normal(6e5, 1e5, 4000)).float()


def prepared(totals):
    model = APP.model()
    assert not model.load_state_dict(APP.prepare(totals), strict=False).unexpected_keys
    return model


def test_numbers_are_standardised_and_mean_imputed_as_in_scikit_learn(patients, add_up):
    model = prepared(add_up(APP.statistics(False), *patients))
    features = model.encoder(patients[0]).numpy()
    expected = np.nan_to_num(StandardScaler().fit_transform(patients[0][:, [0, 2]].double()))
    np.testing.assert_allclose(features[:, :2], expected, atol=1e-5)
    np.testing.assert_allclose(features.mean(0), 0, atol=1e-5)
    assert (features[:, 5:] > 0).tolist() == patients[0][:, [0, 2, 1]].isnan().tolist()
    assert model.head.scale.item() == pytest.approx(patients[1].numpy().std(), rel=1e-5)


def test_what_never_varied_in_training_moves_no_prediction(add_up):
    inputs = torch.tensor([[33.3, 0, torch.nan]]).repeat(1000, 1)
    model = prepared(add_up(APP.statistics(False), inputs, torch.full((1000,), 7.0)))
    assert not model.encoder(torch.tensor([[90, 2, 1e-3], [torch.nan] * 3])).any()
    assert model(inputs)[0, 0] == 7


def test_a_model_that_was_never_prepared_follows_the_declared_ranges():
    inputs = torch.tensor([[0, 0, -1e-3], [100, 2, 1e-3], [torch.nan] * 3])
    model = APP.model()
    assert 1 < model.encoder(inputs).abs().max() < 4
    assert model(inputs)[:, 0].tolist() == [5e5] * 3


def test_private_bounds_are_reached_and_never_passed():
    corners = itertools.product([0, 50, 100, torch.nan], [0], [-1e-3, 0, torch.nan], [0, 5e5, 1e6])
    rows = torch.tensor(list(corners))
    for spec in APP.statistics(True).values():
        if isinstance(spec, Total):
            assert spec.of(rows[:, :3], rows[:, 3]).norm(dim=1).max() == pytest.approx(spec.bound)


def test_slight_noise_gives_nearly_the_true_means_and_deviations(patients, add_up):
    model = prepared(add_up(APP.statistics(True), *patients, noise=0.5))
    assert model.encoder.centre[0] == pytest.approx(30, abs=0.3)
    assert model.encoder.centre[2:5].tolist() == pytest.approx([0.7, 0.2, 0.1], abs=0.02)
    deviations = model.encoder(patients[0]).std(0).tolist()
    assert deviations[0] == pytest.approx(deviations[1], rel=0.05)


@pytest.mark.parametrize("noise", [10, 1e3, 1e6])
def test_no_amount_of_noise_gives_a_wild_encoding(patients, add_up, noise):
    inputs, targets = (part[:100] for part in patients)
    for seed in range(30):
        model = prepared(add_up(APP.statistics(True), inputs, targets, noise=noise, seed=seed))
        assert 0.5 < model.encoder(inputs).norm(dim=1).mean() < 6
        assert 0.8e5 < model.head.scale < 3e5


def test_buffers_live_only_in_layers_without_parameters():
    for layer in APP.model_copy(update={"hidden": (4, 4)}).model().modules():
        assert not (list(layer.buffers(recurse=False)) and list(layer.parameters()))
