import pytest
import torch

from fedcore.api.sections import Train
from fedcore.training import optimizers
from tests.support.forks import Fork


@pytest.mark.parametrize("weight_decay", [0, 0.1])
@pytest.mark.parametrize(
    ("options", "reference"),
    [({}, torch.optim.SGD), ({"momentum": 0.9}, torch.optim.SGD), ({"optimizer": "adam"}, torch.optim.Adam)],
)
def test_the_steps_and_the_state_are_those_of_torchs_classes_to_the_bit(options, reference, weight_decay):
    draw, train = torch.Generator().manual_seed(0), Train(weight_decay=weight_decay, **options)
    ours, theirs = ([torch.ones(3, 2, requires_grad=True), torch.ones(4).double()] for _ in range(2))
    optimizer = optimizers.Optimizer(train, ours, 0.05)
    peer = reference(theirs, 0.05, weight_decay=weight_decay, **({"momentum": 0.9} if train.momentum else {}))
    for moving in (1, 2, 2, 1, 2):
        for own, other in zip(ours[:moving], theirs, strict=False):
            own.grad = torch.randn(own.shape, dtype=own.dtype, generator=draw)
            other.grad = own.grad.clone()
        for each in (optimizer, peer):
            each.step()
            each.zero_grad()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    states = [optimizer.state[param] for param in ours], [peer.state[param] for param in theirs]
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_a_step_does_not_wait_for_torchs_compiler_to_load(tmp_path):
    code = """
import sys, torch
from fedcore.training import optimizers
from fedcore.api.sections import Train
(param := torch.ones(1)).grad = torch.ones(1)
for name in ("sgd", "adam"):
    optimizers.Optimizer(Train(optimizer=name), [param], 0.1).step()
sys.exit("torch._dynamo" in sys.modules)
"""
    assert Fork(tmp_path / "log", [], code).wait(120) == 0, (tmp_path / "log").read_text()
