"""Models whose tensors match are merged as peft would fold them, or refused."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import torch

transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")

SIZES = {"vocab_size": 8, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def llama(**options):
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES | options))


def adapt(folder, kind=peft.LoraConfig, frozen="lora_A", **options):
    """Saves an adapter with random weights, and gives peft's merged ones."""
    model = peft.get_peft_model(llama(), kind(**{"r": 2, "target_modules": ["q_proj", "v_proj"]} | options))
    torch.manual_seed(ord(folder))
    for name, param in model.named_parameters():
        if param.requires_grad and frozen not in name:
            param.data += 0.1 * torch.randn_like(param)
    model.save_pretrained(folder)
    return copy.deepcopy(model).merge_and_unload()


def assert_mean_of(result, one, two):
    mean = {name: (tensor + two.state_dict()[name]) / 2 for name, tensor in one.state_dict().items()}
    torch.testing.assert_close(dict(result), mean)


def edit(path, drop=(), **changes):
    fields = json.loads(Path(path).read_text()) | changes
    Path(path).write_text(json.dumps({key: value for key, value in fields.items() if key not in drop}))


@pytest.mark.parametrize(
    "options", [{}, {"alpha_pattern": {"q_proj": 64}}, {"rank_pattern": {"q_proj": 4}, "use_rslora": True}]
)
def test_like_adapters_with_one_frozen_factor_give_the_mean_of_pefts_merged_weights(merged, options):
    one, two = adapt("a", **options), adapt("b", lora_dropout=0.1, **options)
    edit("b/adapter_config.json", drop=["use_dora", "lora_bias", "qalora_group_size"], peft_version="0.1")
    merged("a b")
    shutil.copy("out", "a/adapter_model.safetensors")
    assert_mean_of(peft.PeftModel.from_pretrained(llama(), "a").merge_and_unload().state_dict(), one, two)


@pytest.mark.parametrize(
    ("both", "second", "cause"),
    [
        ({}, {"alpha_pattern": {"q_proj": 64}}, "differ in alpha_pattern"),
        ({}, {"lora_alpha": 16}, "differ in lora_alpha (adapter_config.json): 8 and 16."),
        ({}, {"use_rslora": True}, "differ in use_rslora"),
        ({}, {"init_lora_weights": "pissa"}, "differ in init_lora_weights"),
        ({}, {"rank_pattern": {"q_proj": 4}}, "has the shape"),
        ({}, {"use_dora": True}, "has no tensor"),
        ({"use_dora": True}, {}, "has use_dora"),
        ({"frozen": "nothing"}, {}, "differ in both factors"),
        ({"kind": peft.LoHaConfig}, {}, "the type 'LOHA'"),
    ],
)
def test_other_adapters_are_refused_and_merge_rightly_once_folded(refusal, merged, both, second, cause):
    one, two = adapt("a", **both), adapt("b", **both | second)
    assert cause in refusal("a b")
    assert cause in refusal("a/adapter_model.safetensors b/adapter_model.safetensors")
    one.save_pretrained("one")
    two.save_pretrained("two")
    assert_mean_of(merged("one two"), one, two)


@pytest.mark.parametrize(("name", "cause"), [("q.alpha", "scaling"), ("q.dora_scale", "no blend")])
def test_adapters_that_have_no_configuration_are_judged_by_their_tensors(save, refusal, name, cause):
    for path, value in {"a": 1.0, "b": 2.0}.items():
        save(path, {"q.lora_down.weight": [[1.0]], "q.lora_up.weight": [[value]], name: value})
    assert cause in refusal("a b")


@pytest.mark.parametrize(
    ("options", "key"),
    [
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}, "rope_theta"),
        ({"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}}, "factor"),
        ({"num_attention_heads": 4}, "num_attention_heads"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"not_yet_invented": False}, "not_yet_invented"),
    ],
)
def test_models_of_other_designs_are_refused_and_so_is_such_a_base(refusal, options, key):
    llama().save_pretrained("a")
    llama(**options).save_pretrained("b")
    assert f"a and b differ in {key} (config.json)" in refusal("a a b")
    assert f"b and a differ in {key}" in refusal("a --base b --method ties")


def test_an_older_way_to_write_the_same_design_is_no_difference(warnings, refusal):
    llama().save_pretrained("a")
    llama(attention_dropout=0.1, pad_token_id=0, use_cache=False).save_pretrained("b")
    old = {"rope_theta": 10000, "rope_scaling": None, "torch_dtype": "float32", "transformers_version": "4.40.0"}
    edit("b/config.json", drop=["rope_parameters", "head_dim", "mlp_bias", "dtype"], **old)
    assert warnings("a b") == []
    edit("b/config.json", rope_theta=500_000)
    assert "rope_theta" in refusal("a b")


@pytest.mark.parametrize(
    ("file", "text", "key"),
    [
        ("job.toml", "[app.columns]\n{} = {{}}\n{} = {{}}", "app.columns"),
        ("job.toml", '[app]\nheads = "{}"', "app.heads"),
        ("config.json", '{{"id2label": {{"0": "{}", "1": "{}"}}}}', "id2label"),
        ("config.json", '{{"text_config": {{"hidden_act": "{}"}}}}', "text_config.hidden_act"),
        ("adapter_config.json", '{{"base_model_name_or_path": "{}/{}"}}', "base_model_name_or_path"),
        ("tokenizer.json", '{{"model": {{"vocab": {{"{}": 0, "{}": 1}}}}}}', "token 0"),
        ("tokenizer.json", '{{"model": {{"vocab": [["{}", 0.0], ["{}", -1.0]]}}}}', "token 0"),
        ("tokenizer.json", '{{"model": {{"vocab": {{}}}}, "added_tokens": [{{"id": 7, "content": "{}"}}]}}', "token 7"),
        ("tokenizer_config.json", '{{"added_tokens_decoder": {{"7": {{"content": "{}"}}}}}}', "token 7"),
        ("added_tokens.json", '{{"{}": 7}}', "token 7"),
        ("vocab.json", '{{"{}": 0, "{}": 1}}', "token 0"),
        ("vocab.txt", "{}\n{}\n", "token 0"),
        ("tokenizer.model", "{}{}", "its contents"),
    ],
)
def test_folders_whose_weights_mean_other_things_are_refused_unless_copied_out(save, refusal, merged, file, text, key):
    for name, order in {"a": "xy", "b": "xy", "c": "yx"}.items():
        save(f"{name}/model.safetensors", {"w": [1.0]})
        Path(name, file).write_text(text.format(*order))
        shutil.copy(f"{name}/model.safetensors", f"{name}/copy.safetensors")
    assert f"a and c differ in {key} " in refusal("a b c")
    assert merged("a b") == merged("a/copy.safetensors c/copy.safetensors")


def test_only_the_base_may_lack_a_token_or_have_other_labels(save, refusal, warnings):
    for name, tokens, label in [("base", "x\n", "LABEL_0"), ("a", "x\ny\n", "ill"), ("b", "x\r\ny\r\n", "ill")]:
        save(f"{name}/model.safetensors", {"w": [1.0]})
        Path(name, "vocab.txt").write_bytes(tokens.encode())
        Path(name, "config.json").write_text(json.dumps({"id2label": {"0": label}}), encoding="utf-8-sig")
    assert warnings("a b --base base --method ties") == []
    Path("base/config.json").unlink()
    assert "token 1 (vocabulary): none and 'y'" in refusal("base a")


@pytest.mark.parametrize("file", ["config.json", "adapter_config.json", "tokenizer.json", "job.toml"])
@pytest.mark.parametrize("damage", ["cut", "list", "folder", "link"])
def test_a_file_that_cannot_be_read_is_refused(save, refusal, file, damage):
    for name in "ab":
        save(f"{name}/model.safetensors", {"w": [1.0]})
    path = Path("b", file)
    {
        "cut": lambda: path.write_text('{"n_head": '),
        "list": lambda: path.write_text("[1, 2]"),
        "folder": path.mkdir,
        "link": lambda: path.symlink_to("gone"),
    }[damage]()
    assert str(path) in refusal("a b")
