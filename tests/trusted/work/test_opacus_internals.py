"""What `per_example` assumes of Opacus and torch beyond their public APIs. A new release fails here first."""

import pytest
import torch
from opacus.grad_sample import GradSampleHooks
from opacus.validators import ModuleValidator
from torch import nn

from fedcore.trusted.work.per_example import _forget_batch


def attributes(layer):
    return set(vars(layer)), dict(vars(layer.weight))


@pytest.mark.filterwarnings("ignore:Full backward hook is firing")
def test_all_that_opacus_keeps_of_an_unfinished_batch_is_forgotten():
    layer = nn.Linear(2, 1)
    GradSampleHooks(layer, loss_reduction="sum")
    before = attributes(layer)
    layer(torch.ones(3, 2))
    layer(torch.ones(3, 2)).sum().backward()
    assert {"activations", "max_batch_len"} <= vars(layer).keys()
    assert {"_current_grad_sample", "_forward_counter"} <= vars(layer.weight).keys()
    _forget_batch(layer, dict(layer.named_parameters()))
    assert attributes(layer) == before


def test_opacus_hooks_only_the_layers_that_iterate_submodules_gives():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))

    class Hooks(GradSampleHooks):
        def iterate_submodules(self, module):
            return () if module is model[0] else super().iterate_submodules(module)

    Hooks(model)
    assert [bool(layer._forward_hooks) for layer in model] == [False, True]


def test_opacus_has_a_validator_for_each_layer_that_check_model_leaves_to_it():
    assert {nn.LSTM, nn.GRU, nn.MultiheadAttention} <= ModuleValidator.VALIDATORS.keys()
