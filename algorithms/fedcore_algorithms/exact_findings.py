"""What an exact fit shows: the estimates that can be trusted, why the others cannot, and who was analysed."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fedcore.api import Estimate, Table, Tensors
from fedcore_algorithms.estimates import wald
from fedcore_algorithms.fit import SHRUNK, Findings, Fit, basis_of

if TYPE_CHECKING:
    from fedcore_algorithms.newton import ExactFit

_MOST_NAMED = 8
_EVENTS_WANTED = 10
"""For each coefficient (Peduzzi et al., 1996)."""
_OVERDISPERSED = 1.5


def findings(fit: "ExactFit", columns: Tensors, steps: Tensors) -> Findings:
    rows, patients, family = int(columns["rows"]), int(columns["patients"]), fit.family
    is_indicator = fit.each_output(torch.tensor([term.is_indicator for term in fit.terms.all]))
    listed = ~(is_indicator & fit.each_output(columns["unused"])) & (fit.is_slope() | family.has_intercept)
    hidden, sentences = torch.zeros_like(listed), []
    for marks, reason in _problems(fit, columns, steps, is_indicator):
        if (fresh := marks & listed & ~hidden).any():
            sentences.append(f"No estimate is shown for {_named(fit, fresh)}: {reason}")
        hidden |= marks

    to_own, is_sandwich = basis_of(columns).to_own_units(family.outputs), fit.robust or patients < rows
    covariance, freedom = _covariance(fit, columns, steps, is_sandwich)
    numbers = zip((to_own @ steps["theta"][0]).tolist(), (to_own @ covariance * to_own).sum(1).tolist(), strict=True)
    estimates = [
        Estimate(term=name) if hidden[place] or not variance > 0 else wald(name, estimate, variance, freedom)
        for place, (name, (estimate, variance)) in enumerate(zip(fit.names(), numbers, strict=True))
        if listed[place]
    ]
    errors = "Standard errors are " + (
        "clustered by patient" if patients < rows else "robust (sandwich)" if fit.robust else "the model's own"
    )
    note = " ".join([f"{_analysed(fit, columns)}.", f"{errors}.", *_cautions(fit, columns, steps, is_sandwich)])
    method = " ".join(_method(fit, columns, steps, errors, freedom))
    return Findings(estimates, method, note, [_flow(fit, columns), *sentences])


def _covariance(fit: Fit, columns: Tensors, steps: Tensors, is_sandwich: bool) -> tuple[Tensor, float]:
    """With its degrees of freedom. A sandwich has the usual correction for few clusters, which Cox's model lacks."""
    inverse, family = steps["inverse"], fit.family
    rows, patients, count = float(columns["rows"]), float(columns["patients"]), float(steps["active"].sum())
    spare = max(rows - count, 1.0)
    freedom = (max(patients - 1, 1.0) if patients < rows else spare) if family.has_scale else math.inf
    if not is_sandwich:
        return inverse * (steps["dispersion"] if family.has_scale else 1.0), freedom
    correction = patients / max(patients - 1, 1.0) * (rows - 1) / spare if family.has_intercept else 1.0
    return correction * inverse @ steps["meat"] @ inverse, freedom


def _problems(fit: Fit, columns: Tensors, steps: Tensors, is_indicator: Tensor) -> Iterator[tuple[Tensor, str]]:
    """In order, so that nothing is said of the outcomes of a few patients."""
    few, least = fit.each_output(columns["few"]), int(columns["min_cell"])
    yield few & is_indicator, f"fewer than {least} patients lack that value, or have it."
    yield few, f"fewer than {least} patients differ from the rest in it. Merge it with another value, or remove it."
    if columns["usual"].any():
        yield ~fit.is_slope(), "it would describe those few patients."
    yield fit.each_output(columns["unused"]), "no row in the analysis has it. Remove it."
    within = "" if fit.family.has_intercept else " within each client, and the model compares only within clients"
    yield steps["constant"], f"it is constant{within}. Remove it."
    if (steps["aliased"] & ~is_indicator & ~few).any():
        cure = "Remove one of the terms, or set algorithm.ridge = 1."
        yield steps["aliased"], f"collinear terms determine each other, so their effects cannot be told apart. {cure}"
    yield steps["aliased"], "these columns are missing in the same rows. The other estimates allow for that."
    yield (
        steps["separated"],
        "it separates the outcomes, as a category with no events or only events does, so its estimate is infinite. "
        "Merge or reorder the category's values, remove the term, or set algorithm.ridge = 1.",
    )
    if not steps["converged"]:
        count = int(steps["count"])
        yield (
            torch.ones_like(few),
            f"the fit has not converged. Resume with more rounds than {count}, or set algorithm.ridge = 1.",
        )


def _named(fit: Fit, marks: Tensor) -> str:
    names = [name for name, is_marked in zip(fit.names(), marks.tolist(), strict=True) if is_marked]
    return ", ".join(names[:_MOST_NAMED]) + f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)


def _analysed(fit: Fit, columns: Tensors) -> str:
    rows, patients = int(columns["rows"]), int(columns["patients"])
    text = f"{rows:,} rows" + f" of {patients:,} patients" * (patients < rows)
    if not fit.family.has_scale and fit.family.outputs == 1:
        events, least = int(columns["outcomes"][-1]), int(columns["min_cell"])
        count = f"over {patients - least:,}" if 0 < patients - events < least else f"{events:,}"
        text += f", among them {count} patients {fit.family.kind_names()[-1]}"
    if lost := int(columns["incomplete"]):
        text += f"; {_span(*_bounds(lost, columns))} more lacked a predictor"
    return text


def _cautions(fit: Fit, columns: Tensors, steps: Tensors, is_sandwich: bool) -> Iterator[str]:
    family, slopes = fit.family, int((steps["active"] & fit.is_slope()).sum()) // fit.family.outputs
    if fit.ridge:
        yield SHRUNK
    elif not family.has_scale and (each := float(columns["outcomes"].min()) / slopes) < _EVENTS_WANTED:
        yield f"There are only {each:.1f} events for each term, so the estimates may be too extreme."
    if family.is_dispersed and not (family.has_scale or is_sandwich) and steps["dispersion"] > _OVERDISPERSED:
        yield (
            f"The counts vary {float(steps['dispersion']):.1f} times as much as a Poisson model allows, so these "
            "intervals are too narrow: set algorithm.robust = true."
        )


def _method(fit: "ExactFit", columns: Tensors, steps: Tensors, errors: str, freedom: float) -> Iterator[str]:
    penalty = f", with a ridge penalty of {fit.ridge:g} on the standardised coefficients," * bool(fit.ridge)
    ending = "to convergence" if steps["converged"] else "without converging"
    yield (
        f"The model was fitted{penalty} by Newton's method on sums over all sites, in {int(steps['count'])} steps "
        f"{ending}, as it would be on the pooled rows."
    )
    yield f"The analysis had {_analysed(fit, columns)}."
    law = "the normal distribution" if math.isinf(freedom) else f"Student's t on {freedom:,.0f} degrees of freedom"
    yield f"{errors.replace(' are ', ' were ')}, and 95% Wald intervals and two-sided p-values use {law}."
    if fit.folds:
        yield f"Performance was estimated by {fit.folds}-fold cross-validation by patient."
        if columns["incomplete"]:
            yield "That included the incomplete rows, with the mean for each missing value."


def _flow(fit: "ExactFit", columns: Tensors) -> Table:
    """The first count is a range if any other is, or the difference would give that away."""
    rows = int(columns["rows"])
    removed = [_bounds(count, columns) for count in (*columns["excluded"].tolist(), int(columns["incomplete"]))]
    read = rows + sum(low for low, _ in removed), rows + sum(high for _, high in removed)
    names = ["Rows read" + ", less the test rows" * fit.holds_out, *fit.exclusions, "Lacking a predictor", "Analysed"]
    lines: list[list[str | float | None]] = [
        [name, low if low == high else _span(low, high)]
        for name, (low, high) in zip(names, [read, *removed, (rows, rows)], strict=True)
        if high
    ]
    note = "At the clients that took part, which are those that had a usable row."
    return Table(title="Rows removed at each step", columns=["Step", "Rows"], rows=lines, note=note)


def _bounds(rows: int, columns: Tensors) -> tuple[int, int]:
    """What may be said of a count of rows. Patients are taken to have the average number."""
    least = math.ceil(int(columns["min_cell"]) * float(columns["rows"] / columns["patients"]))
    return (1, least - 1) if columns["min_cell"] > 1 and 0 < rows < least else (rows, rows)


def _span(low: int, high: int) -> str:
    return f"{low:,}" + f" to {high:,}" * (low < high)
