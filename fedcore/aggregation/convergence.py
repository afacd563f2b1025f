"""How far a convex model is from the pooled optimum, by one Newton step from the summed gradient and Hessian.

The size of the last updates cannot say: FedAvg with several local steps comes to rest somewhere else.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from fedcore.aggregation.survey import ROWS, Survey
from fedcore.api.job import Job, checks_convergence
from fedcore.api.tensors import Tensors
from fedcore.api.totals import Total

GRADIENT, HESSIAN = "gradient", "hessian"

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


def declare(job: Job, params: Mapping[str, Tensor]) -> Survey | None:
    size = sum(param.numel() for param in params.values())
    if not checks_convergence(job) or size > MOST_WEIGHTS:
        return None
    return Survey({GRADIENT: Total(size=size), HESSIAN: Total(size=size * (size + 1) // 2)})


def packed(gradient: Tensor, hessian: Tensor, rows: int) -> Tensors:
    return {
        GRADIENT: gradient,
        HESSIAN: hessian[*torch.tril_indices(*hessian.shape)],
        ROWS: gradient.new_tensor([rows]),
    }


def optimum(sums: Tensors) -> Optimum:
    gradient, lower = (sums[name] / sums[ROWS].clamp(min=1) for name in (GRADIENT, HESSIAN))
    hessian = gradient.new_zeros(len(gradient), len(gradient))
    hessian[*torch.tril_indices(*hessian.shape)] = lower
    return newton(gradient, hessian)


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
