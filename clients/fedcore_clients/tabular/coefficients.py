"""A linear model's weights, put back into the columns' own units."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from fedcore.api import Table, Tensors
from fedcore_clients.tables import Column, spell
from fedcore_clients.tabular.encoding import MISSING, NUMBER

_MAX_ROWS = 500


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


def coefficients(state: Tensors, features: Mapping[str, Column], effects: Effects) -> Table:
    rows: list[list[str | float | None]] = []
    for output, weights in enumerate(effects.weights):
        for column, term, value in _terms(state, features, weights):
            ratio = [None if value is None or not column else float(value.exp())] if effects.ratio else []
            names = [*effects.outputs[output : output + 1], column, term]
            rows.append([*names, None if value is None else float(value), *ratio])
        if len(rows) > _MAX_ROWS:
            break
    note = (
        f"{effects.note} They come with no standard errors, so they show what the model does, not what is significant. "
        "Training stops early, which draws them toward 0, and under DP they carry noise. An empty one belongs to a "
        "column or value that never varied in training."
    )
    return Table(
        title="Coefficients",
        columns=[*["Class"] * bool(effects.outputs), "Column", "Term", "Coefficient", *filter(None, [effects.ratio])],
        rows=rows[:_MAX_ROWS],
        note=note + (f" Only the first {_MAX_ROWS} are shown." if len(rows) > _MAX_ROWS else ""),
    )


def _terms(state: Tensors, features: Mapping[str, Column], weights: Tensor) -> Iterator[tuple[str, str, Tensor | None]]:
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
            yield name, "per unit", slopes[own[0]] if gain[own[0]] else None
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
                    contrast = slopes[feature] - reference if known[place] else None
                    yield name, f"{values[place]}, against {values[first]}", contrast
            term, absent = f"missing, against {values[first]}", absent - reference
        flag = torch.nonzero((source == index) & (level == MISSING))[0, 0]
        if gain[flag] and centre[flag]:
            yield name, term, slopes[flag] + absent
    yield "", "intercept", intercept
