"""Jobs on which a fast path could go wrong without a word."""

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from fedcore import Job, Strategy, simulate
from fedcore.simulation import cluster
from fedcore.trusted.examples import Examples, Split
from fedcore.trusted.secagg import graph
from tests.simulation.test_fast_paths import App, both, clients


class Averaging(App):
    def model(self):
        layers = nn.Linear(6, 3), nn.Flatten(), nn.Unflatten(1, (1, -1)), nn.AdaptiveAvgPool1d(3), nn.Flatten()
        return nn.Sequential(*layers).double()


def test_clients_whose_sequences_differ_in_length_train_one_at_a_time():
    data = [
        TensorDataset(each.tensors[0][:, None].repeat(1, length, 1), each.tensors[1])
        for length, each in enumerate(clients(), 1)
    ]
    assert both(data, app=Averaging()).summary["batching"] is None


class WithPenalty(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(6, 3)

    def forward(self, inputs):
        return self.layer(inputs) + 1e-4 * self.layer.weight.square().sum(dim=1)


def test_a_slight_use_of_a_weight_outside_its_layer_is_not_lost():
    class Slight(App):
        def model(self):
            return WithPenalty().double()

    assert both(clients(), app=Slight()).summary["batching"] == "vmap"


@pytest.mark.parametrize("layer", ["", "0", "1"])
def test_a_slight_hook_on_a_chain_of_layers_is_not_skipped(layer):
    class Hooked(App):
        def model(self):
            model = nn.Sequential(nn.Linear(6, 4), nn.ReLU(), nn.Linear(4, 3)).double()
            model.get_submodule(layer).register_forward_hook(lambda _, inputs, outputs: outputs * 1.0001)
            return model

    assert both(clients(), app=Hooked()).summary["batching"] == "batched matmuls"


def test_a_hook_that_draws_random_numbers_gets_each_clients_own():
    class Langevin(Strategy):
        def correct(self, grads, params, local):
            return {name: grad + torch.randn_like(grad) for name, grad in grads.items()}

    both(clients(), strategy=Langevin())


def test_a_loss_that_cannot_take_its_channels_last_gets_them_first():
    class Segmenting(App):
        def model(self):
            return nn.Sequential(nn.Unflatten(1, (2, 1, 3)), nn.Conv2d(2, 2, 1)).double()

        def loss(self, outputs, targets):
            return super().loss(outputs.view(len(outputs), -1), targets)

        def metrics(self, private):
            return {}

    both(clients(), app=Segmenting())


def test_data_that_an_app_keeps_to_itself_goes_to_a_worker_whole():
    own = Examples(clients()[0], torch.arange(1), opaque=True)
    sent = cluster._compact(Split(own, own))
    assert all(part.opaque and len(part.source) == len(own.source) for part in (sent.train, sent.test))


def course(**options):
    """Who was in each round, and after how many tries, which must not depend on the masks."""
    data, simulation = options.pop("data"), options.pop("simulation")
    found, expected = (
        [
            (line["status"], line["clients"], line["retries"], line["left_out"], line["test_clients"])
            for line in simulate(Job(simulation=simulation | {"masks": masks}, **options), data=data).history
        ]
        for masks in (False, True)
    )
    assert found == expected
    return found


def test_without_masks_a_scale_sum_falls_short_as_often():
    lines = course(data=clients(count=6), app=App(kind="wide"), rounds=6, simulation={"dropout": 0.35})
    assert any(retries for _, _, retries, _, _ in lines)


def test_without_masks_no_client_uploads_twice_under_distributed_noise():
    privacy = {"unit": "client", "clip_quantile": 0}
    lines = course(data=clients(count=5), app=App(), rounds=10, privacy=privacy, simulation={"dropout": 0.35})
    assert any(status == "skipped" and retries for status, _, retries, _, _ in lines)


def test_without_masks_a_ring_that_is_too_thin_still_costs_retries(monkeypatch, request):
    monkeypatch.setattr(graph, "SMALLEST_RING", 12)
    graph.sparse_for.cache_clear()
    request.addfinalizer(graph.sparse_for.cache_clear)
    options = {"cohort": {"dropout": 0}, "simulation": {"dropout": 0.1}}
    lines = course(data=clients(count=12), app=App(test_fraction=0), rounds=5, **options)
    assert any(retries for _, _, retries, _, _ in lines)


@pytest.mark.parametrize("inplace", [False, True])
def test_pooling_first_changes_neither_the_weights_nor_the_order_of_the_users_layers(inplace):
    class Pooling(App):
        def model(self):
            features = nn.Conv2d(1, 3, 2, padding=1), nn.ReLU(inplace), nn.MaxPool2d(2, 1, 1)
            return nn.Sequential(nn.Unflatten(1, (1, 2, 3)), *features, nn.Flatten(), nn.Linear(60, 3)).double()

    model = both(clients(), app=Pooling()).model
    assert [type(layer) for layer in model[2:4]] == [nn.ReLU, nn.MaxPool2d]
