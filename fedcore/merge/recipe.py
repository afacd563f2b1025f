"""A merge's method and settings. Nothing here needs torch, so a mistake in them is reported at once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from fedcore.api.errors import InputError

Method = Literal["average", "task_arithmetic", "ties", "dare", "dare_ties"]

DENSITY = 0.5

_USERS = {
    "scale": ("task_arithmetic", "ties", "dare", "dare_ties"),
    "density": ("ties", "dare", "dare_ties"),
    "seed": ("dare", "dare_ties"),
}


@dataclass(frozen=True)
class Recipe:
    models: tuple[Path, ...]
    base: Path | None
    method: Method
    weights: tuple[float, ...]
    scale: float
    density: float
    seed: int


def make_recipe(
    models: Sequence[Path],
    base: Path | None = None,
    method: Method = "average",
    weights: Sequence[float] | None = None,
    scale: float | None = None,
    density: float | None = None,
    seed: int | None = None,
) -> Recipe:
    for option, value in (("scale", scale), ("density", density), ("seed", seed)):
        if value is not None and method not in _USERS[option]:
            cure = f"Leave it out, or give --method one of {', '.join(_USERS[option])}."
            raise InputError(f"--{option} does nothing under --method {method}.\n{cure}")
    if method == "average" and len(models) < 2:
        raise InputError("An average needs at least two models.\nGive each as a MODEL.")
    if method != "average" and base is None:
        cure = "Give --base, the model that they were fine-tuned from."
        raise InputError(f"--method {method} works on each model's change from a base.\n{cure}")
    if scale is not None and not math.isfinite(scale):
        raise InputError(f"--scale: {scale} is not a finite number.\nGive one such as 0.5.")
    if density is not None and not 0 < density <= 1:
        raise InputError(f"--density: {density:g} is not a share above 0 and at most 1.\nFor 20%, give 0.2.")
    weights = (1.0,) * len(models) if weights is None else tuple(weights)
    _check_weights(weights, len(models), method)
    return Recipe(tuple(models), base, method, weights, 1.0 if scale is None else scale, density or DENSITY, seed or 0)


def _check_weights(weights: Sequence[float], count: int, method: Method) -> None:
    if len(weights) != count:
        cure = "Give one weight for each model, in order, with commas between them and a point for decimals."
        raise InputError(f"--weights: the number of weights is {len(weights)}, and of models {count}.\n{cure}")
    if not math.isfinite(sum(map(abs, weights))) or not any(weights):
        raise InputError("--weights: they must be finite, and not all 0.\nGive weights such as 3,1.")
    if method == "average" and min(weights) < 0:
        cure = "To subtract a task, use --method task_arithmetic."
        raise InputError(f"--weights: an average takes no negative weight.\n{cure}")
