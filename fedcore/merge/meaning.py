"""Refuses models whose tensors match, but whose blend would not be the blend of what they compute."""

import re
from collections.abc import Iterator
from itertools import combinations

from fedcore.api.errors import InputError
from fedcore.merge.lineup import Lineup
from fedcore.merge.sidefiles import ADAPTER, VOCABULARY
from fedcore.merge.similarity import Similarity
from fedcore.merge.sources import Source

FACTOR = re.compile(r"lora_(?:embedding_)?(?:(a|down)|b|up)\b", re.IGNORECASE)

_FOLD = "Fold each adapter into its model, with peft's merge_and_unload or as in RUN/export/model, and merge those"
_LINEAR_TYPES = ("LORA", "IA3", "LN_TUNING", "TRAINABLE_TOKENS", "PROMPT_TUNING", "PREFIX_TUNING", "P_TUNING")
_NONLINEAR_OPTIONS = ("use_dora", "kasa_config", "arrow_config", "monteclora_config")
_NONLINEAR_TENSOR = re.compile(r"lora_magnitude_vector|dora_scale|lora_E\b|hada_w|lokr_w")
_TASK = ("id2label", "problem_type", "app.label", "app.event", "app.classes")
"""A base may have been trained for another."""

_LONGEST_VALUE = 60


def require_same_meaning(lineup: Lineup) -> None:
    for one, other in combinations(lineup.sources, 2):
        if difference := next(_differences(one, other, one is lineup.base), None):
            is_adapter = ADAPTER in one.settings
            raise InputError(
                f"{one.path} and {other.path} differ in {difference}. Their weights do not mean the same.\n"
                f"{_FOLD if is_adapter else 'Merge models that were fine-tuned from one base, with one design'}. "
                "If you know that the difference is harmless, merge copies of the weights under other names."
            )
    for source in lineup.sources:
        if sign := next(_nonlinear(source), None):
            problem = f"this adapter has {sign}, so a blend of its tensors is no blend of what it does to the model."
            raise InputError(f"{source.path}: {problem}\n{_FOLD}.")


def require_one_factor(similarity: dict[str, Similarity]) -> None:
    """LoRA changes a layer by α·B·A, which is linear in either factor if the rest is shared."""
    varying = [name for name in sorted(similarity) if any(similarity[name].differs)]
    factors = [(name, match) for name in varying if (match := FACTOR.search(name))]
    layers_with_b = {FACTOR.sub("", name) for name, match in factors if not match[1]}
    for name, match in factors:
        if match[1] and FACTOR.sub("", name) in layers_with_b:
            raise InputError(
                f'These LoRA adapters differ in both factors, as at "{name}". Merging A and B apart does not merge '
                f"their product, which is what changes the model.\n{_FOLD}, or train the adapters with one frozen A."
            )
    alphas = {f"{name[: match.start()]}alpha" for name in similarity if (match := FACTOR.search(name))}
    if differing := alphas.intersection(varying):
        raise InputError(f'These LoRA adapters differ in their scaling, as at "{min(differing)}".\n{_FOLD}.')


def _differences(one: Source, other: Source, is_base: bool) -> Iterator[str]:
    for subject in sorted(one.settings.keys() & other.settings.keys()):
        ours, theirs = one.settings[subject], other.settings[subject]
        # Fine-tuning may give a token to a row that the base had to spare.
        for key in sorted(ours if is_base and subject == VOCABULARY else ours | theirs):
            if ours.get(key) != theirs.get(key) and not (is_base and key in _TASK):
                yield f"{key} ({subject}): {_shown(ours.get(key))} and {_shown(theirs.get(key))}"


def _nonlinear(source: Source) -> Iterator[str]:
    config = source.settings.get(ADAPTER, {})
    if (kind := config.get("peft_type", "LORA")) not in _LINEAR_TYPES:
        yield f"the type {_shown(kind)}"
    yield from (option for option in _NONLINEAR_OPTIONS if option in config)
    yield from (f'"{name}"' for name in source.tensors if _NONLINEAR_TENSOR.search(name))


def _shown(value: object) -> str:
    text = "none" if value is None else repr(value)
    return text[:_LONGEST_VALUE] + "..." * (len(text) > _LONGEST_VALUE)
