"""Reasons why a merge that can be done may give a poor model."""

import math
from collections.abc import Iterator

from fedcore.merge.lineup import Lineup
from fedcore.merge.meaning import FACTOR
from fedcore.merge.similarity import Similarity

RELATED = 0.2
"""The least correlation that counts as a shared base. benchmarks/merging.py measures both sides of it."""

_FEWEST_VALUES = 32


def kinship(lineup: Lineup, similarity: dict[str, Similarity]) -> list[float | None]:
    """For each source after the first, its tensors' mean correlation with the first's, weighted by their sizes.

    Equal tensors are left out, since unrelated models share masks and tables. So are LoRA's factors, of which one
    starts at zero. It is None where too little is left to judge by.
    """
    names = [name for name in lineup.names("weight") if name in similarity and not FACTOR.search(name)]
    means = []
    for row in range(1, len(lineup.sources)):
        telling = [
            (lineup.tensors[name].count, similarity[name].correlation[row])
            for name in names
            if similarity[name].differs[row] and math.isfinite(similarity[name].correlation[row])
        ]
        total = sum(count for count, _ in telling)
        means.append(sum(count * value for count, value in telling) / total if total >= _FEWEST_VALUES else None)
    return means


def warnings(lineup: Lineup, similarity: dict[str, Similarity]) -> Iterator[str]:
    first, *others = lineup.sources
    for other, correlation in zip(others, kinship(lineup, similarity), strict=True):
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
    for subject in sorted({subject for source in lineup.sources for subject in source.settings}):
        if lacking := [source.path for source in lineup.sources if subject not in source.settings]:
            yield f"{lacking[0]} has no {subject}, and another has. Check that their weights mean the same."
    if lineup.base and (spare := lineup.base.tensors.keys() - lineup.tensors.keys()):
        yield f'{lineup.base.path} has tensors that the models lack, such as "{min(spare)}". They are left out.'
