"""The formulas, on one piece of a tensor. A piece has a row for the base, if there is one, and then for each model."""

import zlib

import numpy as np
import torch
from torch import Tensor

from fedcore.api.randomness import derive_seed
from fedcore.merge.lineup import Kind, finite
from fedcore.merge.recipe import Recipe
from fedcore.merge.trimming import magnitudes


def combine(piece: Tensor, kind: Kind, place: int, recipe: Recipe, cuts: Tensor | None) -> Tensor:
    """`place` is the piece's number within its tensor, and `cuts` are those of TIES."""
    count = len(recipe.models)
    if kind == "fixed":
        return piece[0]
    if kind == "counter":
        return piece[-count:].amax(0)
    values, weights = finite(piece), torch.tensor(recipe.weights, dtype=torch.float64)
    if recipe.method == "average" or kind == "statistic":
        # A sum of changes could take a variance below 0, and a mean cannot.
        shares = weights.clamp(min=0)
        if not shares.any():
            return piece[0]
        models = values[-count:]
        # As a change from the first, so that values on which all agree keep every bit.
        merged = (models[0] + shares / shares.sum() @ (models - models[0])).clamp(models.amin(0), models.amax(0))
    else:
        changes = values[1:] - values[0]
        if cuts is not None:
            changes = changes * (magnitudes(changes) >= cuts)
        if recipe.method in ("dare", "dare_ties"):
            changes = _drop_and_rescale(changes, recipe, place)
        changes = changes * weights[:, None]
        change = _elect_and_average(changes) if recipe.method in ("ties", "dare_ties") else changes.sum(0)
        merged = values[0] + recipe.scale * change
    return torch.where(piece[0].isinf(), piece[0], merged.to(piece.dtype))


def _drop_and_rescale(changes: Tensor, recipe: Recipe, place: int) -> Tensor:
    """DARE (Yu et al., 2024)."""
    # Seeded by the values and not the name, so that a tied tensor that is stored under two names stays tied.
    seed = derive_seed(recipe.seed, "dare", place, zlib.crc32(changes.numpy().data))
    kept = np.random.default_rng(seed).random(tuple(changes.shape)) < recipe.density
    return changes * torch.from_numpy(kept) / recipe.density


def _elect_and_average(changes: Tensor) -> Tensor:
    """TIES (Yadav et al., 2023): the mean of the changes that have the sign of their sum."""
    agree = (changes.sign() * changes.sum(0).sign()).clamp(min=0)
    return (changes * agree).sum(0) / agree.sum(0).clamp(min=1)
