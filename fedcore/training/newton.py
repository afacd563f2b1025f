"""Newton's method, for a client app whose loss is convex in few weights."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from fedcore.api.algorithms import trains_network
from fedcore.api.errors import blame
from fedcore.api.job import Job
from fedcore.api.options import overrides
from fedcore.api.tensors import Tensors

MOST_WEIGHTS = 500
"""Their Hessian is 3 MB for each client."""

_FLAT = 1e-9
"""A curvature this far under the greatest is rounding."""


@dataclass(frozen=True)
class Optimum:
    """Each vector has an entry for every trainable number."""

    step: Tensor
    """From the model to the optimum."""
    flat: Tensor
    """A direction in which the loss does not change, such as between two columns that are alike; or zeros."""
    least_curvature: float
    most_curvature: float


def has_effects(job: Job) -> bool:
    with blame(job.app, "has_effects"):
        return trains_network(job) and job.app.has_effects()


def is_convex(job: Job, weights: int) -> bool:
    """Whether a step can be had. Under DP the Hessian would cost budget, and its noise would drown the step."""
    is_exact = not (job.privacy or job.personal or job.blocks or overrides(job.app, "evaluate"))
    return has_effects(job) and is_exact and weights <= MOST_WEIGHTS


def newton(gradient: Tensor, hessian: Tensor) -> Optimum:
    """It reads only the Hessian's lower triangle."""
    curvatures, directions = torch.linalg.eigh(hessian)
    most = max(float(curvatures[-1]), 1e-30)
    curved = curvatures > _FLAT * most
    # Where the loss slopes and does not curve, as on a row that is far off, the step must come out huge.
    slopes = gradient @ directions
    step = -directions @ torch.where(curved | (slopes.abs() > 1e-6), slopes / curvatures.clamp(min=_FLAT * most), 0.0)
    # Drawn in the weights' own axes, so that it does not depend on which basis of the flat space was found.
    draw = torch.randn(len(gradient), generator=torch.Generator().manual_seed(0), dtype=gradient.dtype)
    flat = directions[:, ~curved] @ (draw @ directions[:, ~curved])
    return Optimum(step, flat, float(curvatures.where(curved, most).min()), most)


def moved(params: Mapping[str, Tensor], by: Tensor) -> Tensors:
    parts = by.split([param.numel() for param in params.values()])
    return {name: param + part.view_as(param) for (name, param), part in zip(params.items(), parts, strict=True)}
