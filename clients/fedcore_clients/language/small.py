"""A transformer over bytes. It has GPT-2's layout and names, so that transformers can load it."""

import json
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional

from fedcore_clients.language.scorer import positions_of

VOCABULARY = 256


class Transformer(nn.Module):
    def __init__(self, layers: int, width: int, heads: int, context: int) -> None:
        super().__init__()
        self.config = {"n_layer": layers, "n_embd": width, "n_head": heads, "n_positions": context}
        self.wte, self.wpe = nn.Embedding(VOCABULARY, width), nn.Embedding(context, width)
        self.h = nn.ModuleList(_Block(width, heads) for _ in range(layers))
        self.ln_f = nn.LayerNorm(width)
        self.lm_head = nn.Linear(width, VOCABULARY, bias=False)
        for table in (self.wte, self.wpe):
            nn.init.uniform_(table.weight, -0.5, 0.5)

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.wte(tokens) + self.wpe(positions_of(tokens))
        for block in self.h:
            hidden = block(hidden)
        logits: Tensor = self.lm_head(self.ln_f(hidden))
        return logits


class _Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.ln_1 = nn.LayerNorm(width)
        self.attn = nn.ModuleDict({"c_attn": nn.Linear(width, 3 * width), "c_proj": nn.Linear(width, width)})
        self.ln_2 = nn.LayerNorm(width)
        self.mlp = nn.ModuleDict({"c_fc": nn.Linear(width, 4 * width), "c_proj": nn.Linear(4 * width, width)})
        # A block starts by changing nothing, which makes Adam's first steps safe without a warm-up.
        for param in (*self.attn["c_proj"].parameters(), *self.mlp["c_proj"].parameters()):
            nn.init.zeros_(param)

    def forward(self, hidden: Tensor) -> Tensor:
        projected = self.attn["c_attn"](self.ln_1(hidden)).unflatten(2, (3, self.heads, -1))
        queries, keys, values = (part.transpose(1, 2) for part in projected.unbind(2))
        attended = functional.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        hidden = hidden + self.attn["c_proj"](attended.transpose(1, 2).flatten(2))
        outputs: Tensor = hidden + self.mlp["c_proj"](functional.gelu(self.mlp["c_fc"](self.ln_2(hidden))))
        return outputs


def save(network: Transformer, folder: Path) -> None:
    """As a GPT-2 with its tokenizer. Writing it needs no Hugging Face library."""
    folder.mkdir()
    tensors = {
        # GPT-2 keeps its blocks' matrices transposed.
        f"transformer.{name}": (tensor.t() if name.startswith("h.") else tensor).contiguous()
        for name, tensor in network.state_dict().items()
    }
    tensors["lm_head.weight"] = tensors.pop("transformer.lm_head.weight")
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        "vocab_size": VOCABULARY,
        "activation_function": "gelu",
        "tie_word_embeddings": False,
        **network.config,
        **dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0),
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 0),
    }
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": network.config["n_positions"],
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
        **dict.fromkeys(("eos_token", "pad_token"), "\0"),
    }
    for name, contents in {"config": config, "tokenizer": _tokenizer(), "tokenizer_config": settings}.items():
        (folder / f"{name}.json").write_text(json.dumps(contents, indent=2) + "\n")


def _tokenizer() -> dict[str, Any]:
    """Each byte is the token of its own number. Zero, which text never has, serves as the special token."""
    # The format spells a byte that is not a printable Latin-1 character as one from 256 upward.
    hidden = [*range(33), *range(127, 161), 173]
    spelling = {byte: chr(256 + place) for place, byte in enumerate(hidden)} | {0: "\0"}
    step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    vocabulary = {spelling.get(byte, chr(byte)): byte for byte in range(VOCABULARY)}
    return {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": step,
        "decoder": step,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }
