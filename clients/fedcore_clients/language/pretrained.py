"""Loads and saves a Hugging Face causal model: from a folder on this machine, as safetensors, and with no code."""

import inspect
import json
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedcore.api import InputError
from fedcore_clients.language import lora
from fedcore_clients.language.scorer import Scorer, positions_of
from fedcore_clients.language.windows import Tokenizer, Tokens

_SAFELY: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}
# The tokenizer holds hundreds of bytes for each token of a call, so a long text goes to it in pieces.
_PIECE = re.compile(r".{1,65536}(?:\Z|(?=\s))|.{65536}", re.DOTALL)
# transformers patches its own classes while it loads, and two loads at once leave them patched for good.
_ONE_AT_A_TIME = threading.Lock()


class PretrainedScorer(Scorer):
    def __init__(self, network: Any) -> None:
        super().__init__(network, len(network.get_input_embeddings().weight))
        self._takes_positions = "position_ids" in inspect.signature(network.forward).parameters

    def logits(self, tokens: Tensor) -> Tensor:
        positions = {"position_ids": positions_of(tokens)} if self._takes_positions and self.training else {}
        logits: Tensor = self.network(input_ids=tokens, use_cache=False, **positions).logits
        return logits


def model(folder: Path, context: int, rank: int | None) -> Scorer:
    # Seeded first, since what loading draws may differ between releases of transformers.
    generator = torch.Generator().manual_seed(int(torch.randint(2**62, ())))
    scorer = PretrainedScorer(_network(folder, context)).eval()
    with torch.no_grad():
        one, other = scorer.logits(torch.tensor([[1, 2], [1, 3]]))[:, 0]
    if not torch.allclose(one, other, rtol=1e-4, atol=1e-4):
        raise InputError(f"app.pretrained: {folder} looks ahead, as BERT does.\nChoose a causal model, such as GPT-2.")
    if rank:
        lora.adapt(scorer.network, rank, generator)
    return scorer.train()


def tokenizer(folder: Path) -> Tokenizer:
    loaded, vocabulary = _tokenizer(folder), _vocabulary(folder)

    def encode(text: str) -> Tokens:
        pieces = (loaded.encode(piece[0], add_special_tokens=False, verbose=False) for piece in _PIECE.finditer(text))
        tokens = np.concatenate([np.empty(0, np.int32), *(np.array(piece, np.int32) for piece in pieces)])
        # On a GPU, one token that the model lacks would fail the whole task.
        if len(unknown := tokens[tokens >= vocabulary]):
            raise InputError(
                f'app.pretrained: the model has no token "{loaded.decode(unknown[:1].tolist())}", though its '
                "tokenizer does.\nRemove it from the text, or save the model with its own tokenizer."
            )
        return tokens

    return Tokenizer(encode, loaded.bos_token_id if loaded.encode("a")[:1] == [loaded.bos_token_id] else None)


def save(network: Any, source: Path, folder: Path) -> None:
    with _ONE_AT_A_TIME, _quiet():
        network.save_pretrained(folder, state_dict=lora.merged_state(network))
    save_tokenizer(source, folder)


def save_tokenizer(source: Path, folder: Path) -> None:
    _tokenizer(source).save_pretrained(folder)


def _network(folder: Path, context: int) -> Any:
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

    with _reading(folder):
        config = AutoConfig.from_pretrained(folder, **_SAFELY)
        if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or getattr(config, "quantization_config", None):
            raise InputError(f"app.pretrained: {folder} is quantised, or no causal language model.\nChoose another.")
        if context > (longest := getattr(config, "max_position_embeddings", None) or context) > 0:
            raise InputError(f"app.context: {folder} takes at most {longest:,} tokens.\nSet app.context = {longest}.")
        _require_safetensors(folder, config)
        kind: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        network, found = kind.from_pretrained(
            folder,
            use_safetensors=True,
            dtype=torch.float32,
            # Named here, because a config may name a kernel to fetch and run.
            attn_implementation="sdpa" if kind._supports_sdpa else "eager",
            output_loading_info=True,
            **_SAFELY,
        )
    if missing := found["missing_keys"]:
        raise InputError(f'app.pretrained: {folder} has no weights for "{min(missing)}".\nChoose a whole causal model.')
    return network


def _vocabulary(folder: Path) -> int:
    from transformers import AutoConfig

    with _reading(folder):
        return int(AutoConfig.from_pretrained(folder, **_SAFELY).get_text_config().vocab_size)


def _require_safetensors(folder: Path, config: Any) -> None:
    """Whatever it is told, transformers opens the files that a config or an index names."""
    index = folder / "model.safetensors.index.json"
    named = [*json.loads(index.read_bytes())["weight_map"].values()] if index.is_file() else []
    named.append(getattr(config, "transformers_weights", None) or "model.safetensors")
    if not all(name.endswith(".safetensors") for name in named):
        raise InputError(
            f"app.pretrained: {folder} names weights that are not safetensors, and may be a pickle.\n"
            "Save it again with `save_pretrained`."
        )


def _tokenizer(folder: Path) -> Any:
    return _tokenizer_as_of(folder, tuple(file.stat().st_mtime_ns for file in sorted(folder.glob("*.json"))))


@lru_cache(maxsize=1)
def _tokenizer_as_of(folder: Path, changed: tuple[int, ...]) -> Any:
    """A simulation asks once for each client."""
    from transformers import AutoTokenizer

    with _reading(folder):
        loaded = AutoTokenizer.from_pretrained(folder, **_SAFELY)
    # Without its files, transformers makes an empty one.
    if not loaded.encode("a", add_special_tokens=False):
        raise InputError(f"app.pretrained: {folder} has no tokenizer.\nSave it there with its `save_pretrained`.")
    return loaded


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        with _ONE_AT_A_TIME, _quiet():
            yield
    except InputError:
        raise
    except Exception as error:  # transformers raises many kinds.
        if "trust_remote_code" in str(error):
            raise InputError(
                f"app.pretrained: {folder} needs code of its own, which fedcore never runs.\n"
                "Choose a model that transformers itself supports."
            ) from None
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"app.pretrained: {folder} cannot be loaded: {cause}\nFetch or save it again.") from None


@contextmanager
def _quiet() -> Iterator[None]:
    """Its progress bars and reports would break into fedcore's."""
    from transformers.utils import logging

    settings: Any = logging
    verbosity, has_bars = settings.get_verbosity(), settings.is_progress_bar_enabled()
    settings.set_verbosity_error()
    settings.disable_progress_bar()
    try:
        yield
    finally:
        settings.set_verbosity(verbosity)
        if has_bars:
            settings.enable_progress_bar()
