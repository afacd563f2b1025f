"""What the files beside a model's weights say about their meaning: its configuration, its tokens and its job."""

import hashlib
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fedcore.api import jobfile
from fedcore.api.errors import InputError
from fedcore.disk.homes import JOB
from fedcore.merge.tensorfiles import unreadable

Settings = dict[str, Any]

ADAPTER, VOCABULARY = "adapter_config.json", "vocabulary"

_LARGEST_JSON = 100_000_000

# Any key that is not listed here counts, so that a new one is refused and not overlooked. These only steer training
# or generation, or are settled by the tensors' own names and shapes.
_IDLE_IN_MODEL = re.compile(
    r"_.*|.*(dropout|pdrop|layerdrop).*|transformers_version|(bos|eos|pad)_token_id|(torch_)?dtype|architectures"
    r"|auto_map|use_cache|initializer_range|gradient_checkpointing|pretraining_tp|task_specific_params"
    r"|output_(attentions|hidden_states)|return_dict|label2id|head_dim|(mlp|attention)_bias"
)
_IDLE_IN_ADAPTER = re.compile(
    r".*dropout|peft_version|inference_mode|auto_mapping|task_type|r|rank_pattern|bias|(target|exclude)_modules"
    r"|target_parameters|modules_to_save|layers_(to_transform|pattern)|megatron_core|qalora_group_size|eva_config"
)
_IDLE_IN_APP = re.compile(r"test_fraction|patient|record|reading|missing|min_cell")
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
"""The ways to initialise LoRA that leave the base model's weights alone."""


def read_json(path: Path) -> Settings:
    cure = "Copy or download the model's folder again."
    try:
        if not path.is_file() or path.stat().st_size > _LARGEST_JSON:
            raise ValueError
        fields = json.loads(path.read_bytes(), parse_constant=str)
    except OSError as error:
        raise unreadable(path, error) from None
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise InputError(f"{path}: this is not JSON with an object in it.\n{cure}")
    return fields


def settings_in(folder: Path) -> dict[str, Settings]:
    """By the file, or the subject, that they come from."""
    found: dict[str, Settings] = {}
    for name, (subject, read) in _READERS.items():
        if not os.path.lexists(path := folder / name):
            continue
        try:
            found[subject] = found.get(subject, {}) | read(path)
        except OSError as error:
            raise unreadable(path, error) from None
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            cure = "Copy or download the model's folder again."
            raise InputError(f"{path}: this is not laid out as such a file should be.\n{cure}") from None
    return {subject: settings for subject, settings in found.items() if settings}


def _model(path: Path) -> Settings:
    return _flat(read_json(path))


def _flat(config: Settings, prefix: str = "") -> Settings:
    # transformers has had three ways to write the rotary embedding.
    rope = {"rope_theta": config.get("rope_theta")} | (config.get("rope_scaling") or {})
    rope |= config.get("rope_parameters") or {}
    kind = rope.pop("type", None)
    kind = rope.pop("rope_type", kind)
    rest = {key: value for key, value in config.items() if key not in ("rope_scaling", "rope_parameters")}
    settings: Settings = {}
    for key, value in (rest | rope | {"rope_type": None if kind == "default" else kind}).items():
        if key.endswith("_config") and isinstance(value, dict):
            settings |= _flat(value, f"{prefix}{key}.")
        elif not _IDLE_IN_MODEL.fullmatch(key):
            settings[prefix + key] = value
    return settings


def _adapter(path: Path) -> Settings:
    config = read_json(path)
    if config.get("init_lora_weights") in _PLAIN_STARTS:
        del config["init_lora_weights"]
    # Each release of peft writes more switches, which are off by default.
    return {key: value for key, value in config.items() if value and not _IDLE_IN_ADAPTER.fullmatch(key)}


def _app(path: Path) -> Settings:
    app = jobfile.parse(jobfile.read_text(path), str(path)).get("app", {})
    # As text, since the order of a table's keys can decide which weight is which column's.
    return {f"app.{key}": repr(value) for key, value in app.items() if not _IDLE_IN_APP.fullmatch(key)}


def _tokenizer(path: Path) -> Settings:
    fields = read_json(path)
    vocabulary = fields["model"]["vocab"]
    if isinstance(vocabulary, list):
        vocabulary = {token: number for number, (token, _) in enumerate(vocabulary)}
    return _tokens(vocabulary) | _tokens({added["content"]: added["id"] for added in fields.get("added_tokens") or ()})


def _added_tokens(path: Path) -> Settings:
    return _tokens({added["content"]: key for key, added in read_json(path).get("added_tokens_decoder", {}).items()})


def _tokens(numbers: Settings) -> Settings:
    return {f"token {number}": token for token, number in numbers.items()}


def _listed_tokens(path: Path) -> Settings:
    lines = path.read_text(encoding="utf-8").removesuffix("\n").split("\n")
    return _tokens({token: number for number, token in enumerate(lines)})


def _pieces(path: Path) -> Settings:
    with path.open("rb") as file:
        return {"its contents": hashlib.file_digest(file, "sha256").hexdigest()[:16]}


_READERS: dict[str, tuple[str, Callable[[Path], Settings]]] = {
    "config.json": ("config.json", _model),
    ADAPTER: (ADAPTER, _adapter),
    JOB: (JOB, _app),
    "vocab.txt": (VOCABULARY, _listed_tokens),
    "vocab.json": (VOCABULARY, lambda path: _tokens(read_json(path))),
    "added_tokens.json": (VOCABULARY, lambda path: _tokens(read_json(path))),
    "tokenizer_config.json": (VOCABULARY, _added_tokens),
    "tokenizer.json": (VOCABULARY, _tokenizer),
    **{name: (name, _pieces) for name in ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model")},
}
