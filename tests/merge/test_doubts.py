import copy
from pathlib import Path

import pytest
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


def test_adapters_get_a_warning_only_where_the_merge_is_not_that_of_their_products(save, warnings, merged):
    shared, ups = torch.randn(2, 40), torch.randn(3, 40, 2)
    for name, down, up in zip("abc", [shared, shared, torch.randn(2, 40)], ups, strict=True):
        save(f"{name}/adapter_model.safetensors", {"q.lora_A.weight": down, "q.lora_B.weight": up})
    assert warnings("a b") == []
    result = merged("a b")
    torch.testing.assert_close(result["q.lora_B.weight"] @ result["q.lora_A.weight"], (ups[:2] @ shared).mean(0))
    [warning] = warnings("a c")
    assert 'differ in both factors, as at "q.lora_A.weight"' in warning


@pytest.mark.parametrize(
    ("file", "text", "key"),
    [
        ("job.toml", "[app.columns]\n{} = {{}}\n{} = {{}}", "app.columns"),
        ("config.json", '{{"id2label": {{"0": "{}", "1": "{}"}}}}', "id2label"),
        ("adapter_config.json", '{{"base_model_name_or_path": "{}/{}"}}', "base_model_name_or_path"),
    ],
)
def test_folders_whose_weights_may_mean_other_things_get_a_warning(save, warnings, file, text, key):
    for name, order in {"a": "xy", "b": "xy", "c": "yx"}.items():
        save(f"{name}/model.safetensors", {"w": [1.0]})
        Path(name, file).write_text(text.format(*order))
    [warning] = warnings("a b c")
    assert f"a and c differ in {key}." in warning
