import pytest
import torch
from torch import nn

from fedcore import simulate
from tests.support.toy import WIDTH, Toy, toy_job


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, 1)
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, inputs):
        if self.training:
            self.seen = self.seen + len(inputs)
        return super().forward(inputs)


class App(Toy):
    def model(self):
        return Counting()


def test_a_buffer_that_a_layer_replaces_is_averaged_like_one_changed_in_place(tmp_path):
    run = simulate(toy_job(tmp_path, (10, 10, 20), app=App(test_fraction=0), rounds=2))
    assert float(run.model.seen) == pytest.approx(2 * (10 * 10 + 10 * 10 + 20 * 20) / 40)
