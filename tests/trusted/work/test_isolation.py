import pytest
import torch
from torch import nn

from tests.support.toy import Toy, toy_rows
from tests.support.worker import ONE_FULL_STEP, Rig, app_with, examples_of, flat

ODD = 777.0


class Touchy(nn.Module):
    """Reacts to one rare value, which no probe would try."""

    def __init__(self, react):
        super().__init__()
        self.react = react
        self.register_buffer("scale", torch.ones(()), persistent=False)

    def forward(self, inputs):
        if (inputs == ODD).any():
            self.react(self)
        return inputs * self.scale


def picky_loss(self, outputs, targets):
    if (targets == ODD).any():
        raise ValueError("no such class")
    return Toy.loss(self, outputs, targets)


def touchy(react):
    return app_with(lambda: nn.Sequential(Touchy(react), nn.Linear(4, 1)))


@pytest.mark.parametrize("task", ["update", "evaluation"])
@pytest.mark.parametrize(
    ("app", "complaint"),
    [
        (app_with(loss=picky_loss), "no such class"),
        (touchy(lambda layer: 1 / 0), "ZeroDivisionError"),
        (touchy(lambda layer: layer.scale.mul_(5)), '"0.scale" changes'),
        (touchy(lambda layer: setattr(layer, "scale", torch.tensor(5.0))), '"0.scale" changes'),
    ],
)
def test_a_row_that_breaks_the_app_adds_nothing_and_only_its_owner_hears(app, complaint, task):
    rig, rows = Rig(app, privacy={}, train=ONE_FULL_STEP), toy_rows(21, 0)
    rows["inputs"][6], rows["targets"][6] = ODD, ODD
    examples = examples_of(**rows)
    found = rig.before_noise(examples, task)
    expected = rig.before_noise(examples.select(torch.arange(21) != 6), task)
    if task == "evaluation":
        assert found.pop() == 21
        assert expected.pop() == 20
    torch.testing.assert_close(flat(found), flat(expected), rtol=0, atol=1e-5)
    [error] = rig.complaints
    assert complaint in str(error)


def test_a_layer_that_the_loss_ignores_keeps_no_examples():
    class Spare(nn.Module):
        def __init__(self):
            super().__init__()
            self.used, self.spare = nn.Linear(4, 1), nn.Linear(4, 1)

        def forward(self, inputs):
            self.spare(inputs)
            return self.used(inputs)

    rig = Rig(app_with(Spare), privacy={})
    assert rig.perform(examples_of(**toy_rows(40, 0))).failure is None
    assert not getattr(rig.workspace.model.spare, "activations", None)
