"""Each check is shown to fail, on an app that has only that fault."""

import random

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from fedcore.api import InputError
from fedcore.testing import check_app
from fedcore_clients.tabular import Tabular
from tests.support.deployment import write_table
from tests.support.toy import WIDTH, Toy, toy_rows, write_clients


class Shuffling(Toy):
    def load(self, path):
        inputs, targets = super().load(path).examples.tensors
        order = torch.randperm(len(targets))
        return TensorDataset(inputs[order], targets[order])


class Unseeded(Toy):
    def model(self):
        model = super().model()
        nn.init.constant_(model.bias, random.random())
        return model


class Jittering(Toy):
    def loss(self, outputs, targets):
        return super().loss(outputs, targets + random.random())


class Warming(nn.Linear):
    """Counts its batches where no checkpoint looks."""

    batches = 0

    def forward(self, inputs):
        self.batches += 1
        return super().forward(inputs) * min(1, self.batches / 20)


class Forgetful(Toy):
    def model(self):
        return Warming(WIDTH, 1)


class Normalising(Toy):
    def model(self):
        return nn.Sequential(nn.BatchNorm1d(WIDTH), nn.Dropout(0.2), nn.Linear(WIDTH, 1))


@pytest.fixture
def data(tmp_path):
    return write_clients(tmp_path, [90])["c0"]


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (Shuffling, r"^Shuffling\.load: is not pure"),
        (Unseeded, r'^Unseeded\.model: is not pure: model\["bias"\] differs'),
        (Jittering, r"^Jittering: .* differs between a run with secure sums and one with plain sums"),
        (Forgetful, r"^Forgetful: .* differs after a resume"),
    ],
)
def test_a_broken_app_fails_with_its_fault_named(data, kind, message):
    with pytest.raises(InputError, match=message):
        check_app(kind(), data)


def test_an_app_with_dropout_and_buffers_passes_on_data_sets_in_memory():
    assert check_app(Normalising(), [TensorDataset(*toy_rows(30, seed).values()) for seed in range(3)]) is None


def test_an_app_that_completes_its_options_and_starts_from_statistics_passes(tmp_path):
    assert check_app(Tabular(label="sick", columns={"age": {}}), write_table(tmp_path / "ward.csv", 120)) is None
