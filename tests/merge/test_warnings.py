import copy
from pathlib import Path

import torch
from torch import nn

from fedcore.merge import tensorfiles


def network():
    return nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.ReLU(), nn.Linear(32, 2))


def trained(start, column):
    model, rows = copy.deepcopy(start), torch.randn(64, 16)
    for _ in range(30):
        nn.functional.cross_entropy(model(rows), (rows[:, column] > 0).long()).backward()
        for param in model.parameters():
            param.data -= 0.3 * param.grad
            param.grad = None
    return model


def test_only_models_trained_from_other_first_weights_get_a_warning(save, warnings):
    base = network()
    models = {"base": base, "a": trained(base, 0), "b": trained(base, 1), "stranger": trained(network(), 0)}
    for name, model in models.items():
        # A mask that is larger than the weights, and the same in all, must not make them look related.
        save(name, model.state_dict() | {"mask": torch.ones(64, 64).tril()})
    assert warnings("a b") == warnings("a b --base base --method ties") == warnings("a a") == []
    [warning] = warnings("a b stranger")
    assert "a and stranger seem to share no base" in warning
    [warning] = warnings("a stranger --base base --method task_arithmetic")
    assert "base and stranger seem to share no base" in warning


def test_correlation_is_pearsons_across_pieces(save, warnings, monkeypatch):
    monkeypatch.setattr(tensorfiles, "PIECE", 64)
    one = 5 + torch.randn(300)
    two = torch.randn(300) - one
    save("a", {"w": one})
    save("b", {"w": two})
    assert f"correlation is {torch.stack([one, two]).corrcoef()[0, 1]:.2f}." in warnings("a b")[0]


def test_a_model_with_no_configuration_to_compare_gets_a_warning(save, warnings):
    for name in "ab":
        save(f"{name}/model.safetensors", {"w": [1.0]})
    Path("a/config.json").write_text('{"n_head": 2}')
    [warning] = warnings("a b")
    assert "b has no config.json" in warning
