"""Reasons why a merge that can be done may give a poor model."""

import math
import re
from collections.abc import Iterator

from fedcore.merge.likeness import Likeness
from fedcore.merge.lineup import Lineup

RELATED = 0.2
"""The least correlation that counts as a shared base. benchmarks/merging.py measures both sides of it."""

_FEWEST_VALUES = 32
_FACTOR = re.compile(r"lora_(?:embedding_)?(?:(a|down)|b|up)\b", re.IGNORECASE)


def kinship(lineup: Lineup, likeness: dict[str, Likeness]) -> list[float | None]:
    """For each source after the first, its tensors' mean correlation with the first's, weighted by their sizes.

    Equal tensors are left out, since unrelated models share masks and tables. So are LoRA's factors, of which one
    starts at zero. It is None where too little is left to judge by.
    """
    names = [name for name in lineup.names("weight") if name in likeness and not _FACTOR.search(name)]
    means = []
    for row in range(1, len(lineup.sources)):
        telling = [
            (lineup.tensors[name].count, likeness[name].correlation[row])
            for name in names
            if likeness[name].differs[row] and math.isfinite(likeness[name].correlation[row])
        ]
        total = sum(count for count, _ in telling)
        means.append(sum(count * value for count, value in telling) / total if total >= _FEWEST_VALUES else None)
    return means


def doubts(lineup: Lineup, likeness: dict[str, Likeness]) -> Iterator[str]:
    first, *others = lineup.sources
    for other, correlation in zip(others, kinship(lineup, likeness), strict=True):
        if correlation is not None and correlation < RELATED:
            yield (
                f"{first.path} and {other.path} seem to share no base: their weights' correlation is "
                f"{correlation:z.2f}. The merged model will probably be poor.\n"
                + (
                    "Check that --base is what it was trained from."
                    if lineup.base
                    else "Fine-tune both from one model."
                )
            )
        shared = first.settings.keys() & other.settings.keys()
        if changed := sorted(key for key in shared if first.settings[key] != other.settings[key]):
            keys = ", ".join(changed)
            yield f"{first.path} and {other.path} differ in {keys}. Check that their weights mean the same."
    if name := _loose_adapter(likeness):
        yield (
            f'These LoRA adapters differ in both factors, as at "{name}". Merging A and B apart does not merge their '
            "product, which is what changes the model.\n"
            "Fold each adapter into its model and merge those, or train the adapters with one frozen A."
        )
    if lineup.base and (spare := lineup.base.tensors.keys() - lineup.tensors.keys()):
        yield f'{lineup.base.path} has tensors that the models lack, such as "{min(spare)}". They are left out.'


def _loose_adapter(likeness: dict[str, Likeness]) -> str | None:
    """The A of a layer whose A and B both vary. The product is linear in either one, if the other is shared."""
    varying = [(name, match) for name in likeness if any(likeness[name].differs) and (match := _FACTOR.search(name))]
    layers_with_b = {_FACTOR.sub("", name) for name, match in varying if not match[1]}
    return min((name for name, match in varying if match[1] and _FACTOR.sub("", name) in layers_with_b), default=None)
