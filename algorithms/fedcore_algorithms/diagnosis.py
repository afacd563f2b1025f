"""Finds, from summed information matrices, the coefficients that the data cannot determine."""

import math

import torch
from torch import Tensor

from fedcore.api import RunError, Tensors
from fedcore_algorithms.fit import Fit, basis_of

_REDUNDANT = 1e-10
"""The part of a term's variance that the earlier terms must leave. Inputs have seven digits, and this is squared."""
_GROWTH = 1.3
"""Under separation a variance grows by a factor of e each step, however little the likelihood gains."""
_RUNAWAY = 1e11
"""A variance that has grown so much since the first step is rounding, and can grow no more."""


def inverse(matrices: Tensor, active: Tensor) -> Tensor:
    """Of the active coefficients' part, with zeros elsewhere. A direction with no information gets a vast variance."""
    both = active[:, None] & active
    values, vectors = torch.linalg.eigh(matrices.where(both, torch.eye(len(active))))
    floor = 1e-15 * values.amax(-1, keepdim=True).clamp(min=1)
    inverted: Tensor = (vectors / values.maximum(floor)[..., None, :]) @ vectors.mT
    return inverted * both


def redundancy(fit: Fit, information: Tensor, columns: Tensors) -> Tensors:
    """Which coefficients are `active` in the fit, which terms are `constant`, and which are `aliased` with others.

    A term that the earlier ones determine is left out. Their coefficients then stand for it too, so they mean nothing.
    """
    count = len(fit.terms)
    # Each output has the same terms, and so the same redundancy.
    gram, active, constant = information[:count, :count], list[bool](), []
    rest, least = gram.clone(), _REDUNDANT * gram.diagonal().max().clamp(min=1e-12)
    for place in range(count):
        about_mean = gram[place, place] - (gram[0, place] ** 2 / gram[0, 0] if active[:1] == [True] else 0)
        constant.append(place > 0 and bool(about_mean <= least))
        active.append(bool(rest[place, place] > least))
        if active[-1]:
            rest = rest - rest[:, place, None] * rest[place] / rest[place, place]
    is_active, is_constant = torch.tensor(active), torch.tensor(constant)
    null = (torch.eye(count) - inverse(gram, is_active) @ gram)[
        :, ~is_active & ~is_constant & (torch.arange(count) > 0)
    ]
    own = basis_of(columns).to_own_units(1) @ null * columns["scale"][:, None]
    aliased = (own.abs() > 1e-4).any(1)
    if fit.ridge:
        is_active, aliased = ~is_constant & (is_active | (torch.arange(count) > 0)), torch.zeros_like(aliased)
    found = {"active": is_active, "constant": is_constant, "aliased": aliased}
    return {name: fit.each_output(marks) for name, marks in found.items()}


def growing(fit: Fit, now: Tensor, steps: Tensors, columns: Tensors) -> Tensor:
    """The coefficients whose variances are still growing, given the inverse of the information as it is `now`.

    Once the steps are tiny, those are the separated ones. How much a variance has grown in all says little: a steep or
    skewed predictor can multiply it by millions, and still have an estimate.
    """
    to_own = basis_of(columns).to_own_units(fit.family.outputs)
    first = inverse(steps["first"] + (fit.ridge * fit.is_slope().double()).diag(), steps["active"])
    variance, before, at_first = ((to_own @ each * to_own).sum(1) for each in (now, steps.get("inverse", now), first))
    is_growing = (variance > _GROWTH * before) | (variance > _RUNAWAY * at_first)
    return is_growing & (fit.is_slope() | fit.family.has_intercept)


def require_some_effect(fit: Fit, steps: Tensors, likelihood: float) -> None:
    slopes = steps["active"] & fit.is_slope()
    if not slopes.any():
        within = "" if fit.family.has_intercept else " within any client"
        raise RunError(f"No term varies{within}, so there is nothing to estimate.\nCheck app.columns and app.where.")
    # Where the likelihood is a probability, it is over a half only if the model gets every outcome right.
    is_perfect = not (fit.family.is_dispersed or fit.ridge) and likelihood > -math.log(2)
    if is_perfect or steps["separated"][slopes].all():
        strongest = fit.names()[int((steps["theta"][0].abs() * slopes).argmax())]
        raise RunError(
            f"The terms separate the outcomes completely, above all {strongest}, so no estimate is finite.\n"
            "If it gives the outcome away, remove it. Otherwise set algorithm.ridge = 1."
        )
