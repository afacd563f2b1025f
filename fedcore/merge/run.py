"""A merge from start to end: check everything, then write."""

import logging
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from torch import Tensor

from fedcore.api.errors import InputError
from fedcore.merge import tensorfiles
from fedcore.merge.lineup import Lineup
from fedcore.merge.meaning import require_one_factor, require_same_meaning
from fedcore.merge.methods import combine
from fedcore.merge.recipe import Recipe
from fedcore.merge.similarity import similarity_of
from fedcore.merge.sources import NAMES, open_source
from fedcore.merge.trimming import find_cuts
from fedcore.merge.warnings import warnings

log = logging.getLogger("fedcore")

Track = Callable[[list[str], str], Iterable[str]]
"""Yields the names of a pass's tensors, and may show how far the pass, which has that title, has come."""


def merge(recipe: Recipe, out: Path, track: Track = lambda names, _: names) -> Lineup:
    lineup = Lineup([open_source(path) for path in recipe.models], open_source(recipe.base) if recipe.base else None)
    _check_out(out, lineup)
    require_same_meaning(lineup)
    similarity = similarity_of(lineup, track(sorted(lineup.tensors), "Checking"))
    require_one_factor(similarity)
    for warning in warnings(lineup, similarity):
        log.warning("Warning: %s", warning)
    if recipe.method == "average" and recipe.base:
        log.info("An average only checks the models against --base. Other methods merge their changes from it.")

    cuts = None
    if recipe.method == "ties":
        weights = lineup.names("weight")
        cuts = find_cuts(lineup, recipe.density, track(weights, "Ranking"), track(weights, "Trimming"))

    def pieces(name: str) -> Iterator[Tensor]:
        for place, piece in enumerate(lineup.pieces(name)):
            merged = combine(piece, lineup.kind(name), place, recipe, cuts)
            if not merged.sum().isfinite() and (merged.isfinite() != piece[0].isfinite()).any():
                problem = f'"{name}" would be too large for its type, {lineup.tensors[name].dtype}.'
                raise InputError(f"{problem}\nLower --scale or --weights, or raise --density.")
            yield merged

    metadata = {key: value for model in reversed(lineup.models) for key, value in model.metadata.items()}
    tensors = tensorfiles.in_file_order(lineup.tensors)
    merged = (piece for name in track(list(tensors), "Merging") for piece in pieces(name))
    tensorfiles.write(out, tensors, metadata, merged)
    return lineup


def _check_out(out: Path, lineup: Lineup) -> None:
    cure = "Choose another --out."
    try:
        if out.is_dir():
            raise InputError(f"{out}: this is a folder.\nGive --out a file, such as {out / 'merged.safetensors'}.")
        if not (above := next(folder for folder in out.absolute().parents if folder.exists())).is_dir():
            raise InputError(f"{out}: {above} is a file, not a folder.\n{cure}")
        for source in lineup.sources:
            files = {tensor.path for tensor in source.tensors.values()}
            if out.exists() and any(map(out.samefile, files)):
                raise InputError(f"{out}: this is one of the merge's inputs.\n{cure}")
            if out.name in NAMES and out.parent.exists() and out.parent.samefile(source.path):
                raise InputError(f"{out}: this would be taken for the model of {source.path}, an input.\n{cure}")
        if out.exists() and not (out.is_file() and _is_replaceable(out)):
            raise InputError(f"{out}: this exists, and is not a safetensors file.\nRemove it, or choose another --out.")
    except OSError as error:
        raise InputError(f"{out}: cannot write here ({error.strerror}).\n{cure}") from None


def _is_replaceable(path: Path) -> bool:
    with path.open("rb") as file:
        opening = file.read(10)
    return not opening or opening[8:] == b'{"'
