"""A linear model's weights, put back into the columns' own units."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from fedcore.api import Table, Tensors
from fedcore_clients.tables import Column, spell
from fedcore_clients.tabular.encoding import MISSING, NUMBER

_TOLERANCE = 0.02
"""How far a coefficient may be from the optimum's, in its effects' `unit`. That is 2% of a ratio."""


@dataclass(frozen=True)
class Effects:
    """How an objective's outputs are to be read."""

    weights: Tensor
    """A row for each output that is shown: the weight of each feature, and then the bias."""
    ratio: str | None
    """What the exponential of a coefficient is called, if it means anything."""
    note: str
    outputs: tuple[str, ...] = ()
    """The rows' names, if there is a choice."""
    unit: float = 1.0
    """A typical change in the output."""


@dataclass(frozen=True)
class _Term:
    column: str
    name: str
    value: float | None
    """None if it was not learnt."""
    scale: float = 1.0
    """A typical change in the column: a number's deviation."""


def coefficients(
    state: Tensors, features: Mapping[str, Column], own: Effects, best: Effects, other: Effects, is_weighted: bool
) -> Table | str:
    """The table, if each of the model's coefficients is near the optimum's. `best` and `other` are both optima."""
    rows: list[list[str | float | None]] = []
    worst, furthest = 0.0, ""
    for output, fits in enumerate(zip(own.weights, best.weights, other.weights, strict=True)):
        for term, optimal, equal in zip(*(_terms(state, features, weights) for weights in fits), strict=True):
            value, room = term.value, _TOLERANCE * own.unit / term.scale
            if value is not None:
                assert optimal.value is not None and equal.value is not None
                if abs(equal.value - optimal.value) > room / 100:
                    value = None
                elif not (gap := abs(value - optimal.value) / room) <= worst:
                    worst, furthest = gap, f"{term.column} ({term.name})" if term.column else "the intercept"
            ratio = [math.exp(min(value, 700)) if value is not None and term.column else None] if own.ratio else []
            rows.append([*own.outputs[output : output + 1], term.column, term.name, value, *ratio])
    if not worst <= 1:
        return f"It was furthest from the best fit in {furthest}."
    near = f"{_TOLERANCE * own.unit:.2g}"
    note = (
        f"{own.note} The model has converged: each is within about {near} of the best fit to the pooled training rows, "
        "or for a number, within that for one standard deviation of it. They come with no standard errors, so they do "
        "not say what is significant. An empty one belongs to a value that too few patients have, which counts as the "
        "commonest; to a column in which too few differ; or to a term that the data cannot tell from others."
    )
    return Table(
        title="Coefficients",
        columns=[*["Class"] * bool(own.outputs), "Column", "Term", "Coefficient", *filter(None, [own.ratio])],
        rows=rows,
        note=note + " The fit is weighted by class." * is_weighted,
    )


def _terms(state: Tensors, features: Mapping[str, Column], weights: Tensor) -> Iterator[_Term]:
    """They add up to the model's output. The intercept is for numbers of 0 and each category's reference value."""
    source, level = state["encoder.source"], state["encoder.level"]
    centre, gain = state["encoder.centre"].double(), state["encoder.gain"].double()
    slopes = weights[:-1] * gain
    intercept = weights[-1] - (slopes * centre).sum()
    for index, (name, column) in enumerate(features.items()):
        own = torch.nonzero((source == index) & (level != MISSING))[:, 0]
        # A missing cell stands at the centre of each of its features.
        absent = (slopes * centre)[own].sum()
        if level[own[0]] == NUMBER:
            per_deviation = float(gain[own[0]])
            yield _Term(name, "per unit", float(slopes[own[0]]) if per_deviation else None, 1 / (per_deviation or 1))
            against = f"{centre[own[0]]:.4g}" if gain[own[0]] else "any value"
            term, absent = f"missing, against {against}", torch.zeros_like(absent)
        else:
            values = [spell(value) for value in column.values or ()]
            # The commonest value has a centre, and may have no feature of its own.
            known = (gain[own] != 0) | (centre[own] > 1e-9)
            first = int(known.long().argmax())
            reference = slopes[own[first]]
            intercept = intercept + reference
            for place, feature in enumerate(own):
                if place != first:
                    contrast = float(slopes[feature] - reference) if known[place] else None
                    yield _Term(name, f"{values[place]}, against {values[first]}", contrast)
            term, absent = f"missing, against {values[first]}", absent - reference
        flag = torch.nonzero((source == index) & (level == MISSING))[0, 0]
        if gain[flag] and centre[flag]:
            yield _Term(name, term, float(slopes[flag] + absent))
    # It lies as many deviations from the data as the numbers' means do from 0, and their errors grow with that.
    yield _Term("", "intercept", float(intercept), 1 / (1 + float((centre * gain)[level == NUMBER].abs().sum())))
