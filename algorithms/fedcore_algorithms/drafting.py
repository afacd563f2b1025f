"""A regression's lines in a drafted job: what the sample needs for a fit, and examples of the other options."""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fedcore.api import InputError, RunError, State
from fedcore_algorithms import life_table
from fedcore_algorithms.fit import COLUMNS, STEP, Fit
from fedcore_algorithms.terms import Terms

if TYPE_CHECKING:
    from fedcore_algorithms.regression import Regression

_MOST_LOST, _OVERDISPERSED, _MOST_GROUPS, _ALIGNED = 0.1, 1.5, 6, 56


class Draft:
    """It changes no option that the user gave. The `lines` are public, and the `notes` stay with the user."""

    def __init__(self, algorithm: "Regression", inputs: Tensor, trial: Callable[[Mapping[str, Any]], State]) -> None:
        self._algorithm, self._inputs, self._trial = algorithm, inputs, trial
        self._least = max(algorithm.job.stats.min_cell, 1)
        self._chosen: dict[str, Any] = {}
        self._state: State | None = None
        self.lines: list[str] = []
        self.notes: list[str] = []

    def write(self) -> tuple[list[str], list[str]]:
        self._keep_incomplete_rows()
        self._steady_the_fit()
        self.lines += [f"# {line}" for line in self._examples() if line]
        return self.lines, self.notes

    def _keep_incomplete_rows(self) -> None:
        terms = self._fit().terms
        if not self._is_open("missing") or (lost := self._lost(terms)) <= _MOST_LOST * len(self._inputs):
            return
        # An indicator for a few cells would have no estimate, and its line would show that they are there.
        counts = terms.cells(self._inputs, *terms.columns).isnan().sum(0).tolist()
        often = tuple(name for name, count in zip(terms.columns, counts, strict=True) if count >= self._least)
        is_enough = self._lost(replace(terms, indicated=often)) <= _MOST_LOST * len(self._inputs)
        missing = often if is_enough else "indicator"
        loss = f"Complete cases would lose {lost:,} of the {len(self._inputs):,} rows"
        try:
            self._fit(missing=missing)
        except InputError:
            self.notes.append(f"{loss}, and the model is too large for missing indicators. Remove some columns.")
            return
        self._choose("missing", missing, "Complete cases would lose over a tenth of the rows. These keep them instead:")
        self.notes.append(f"{loss}, so the draft has missing indicators.")

    def _steady_the_fit(self) -> None:
        if (problem := self._problem()) is None:
            return
        if not self._is_open("ridge"):
            self.notes.append(f"The draft cannot be fitted as it stands. {problem}")
        elif (remaining := self._problem(ridge=1)) is None:
            self._choose("ridge", 1, "The sample could not be fitted without this, which shrinks the estimates:")
            self.notes.append(f"The draft has ridge = 1, since without it the fit fails. {problem}")
        else:
            self.notes.append(f"The draft cannot be fitted as it stands, even with a ridge. {remaining}")

    def _problem(self, **options: Any) -> str | None:
        """Why the sample gives no estimates with these options, or not all that it should."""
        try:
            self._state = self._trial(self._chosen | options | {"folds": 0})
        except RunError as error:
            return str(error)
        return _withheld(self._fit(), self._state)

    def _examples(self) -> Iterator[str | None]:
        terms = self._fit().terms
        numbers = [name for name in terms.columns if name not in terms.categories]
        sizes = {name: len(terms.features[name].values or ()) for name in terms.categories}
        groups = [name for name, size in sizes.items() if 1 < size <= _MOST_GROUPS]
        crossed = list(dict.fromkeys([*numbers[:1], *groups, *terms.columns]))[:2]
        splines = next(({name: knots} for name in numbers if (knots := self._knots(terms, name))), {})
        needed = {*crossed, *splines, *(() if self._chosen.get("missing") == "indicator" else terms.indicated)}
        yield self._example("terms", [name for name in terms.columns if name in needed], "only these predictors")
        yield self._example("interactions", [crossed] * (len(crossed) == 2), "an effect that differs with another")
        yield self._example("splines", splines, "a curve through these knots, in place of a line")
        yield self._example("by", next(iter(groups), None), "a Kaplan-Meier curve for each value")
        if self._state is None:
            return
        if "ends" in self._state.model:
            horizon = life_table.round_up(float(self._state.model["ends"][-1]) / 3)
            yield self._example("horizon", _plain(horizon), "the time by which `predict` gives the risk")
        family, dispersion = self._fit().family, float(self._state.extra[STEP].get("dispersion", 1.0))
        is_poisson = family.is_dispersed and not family.has_scale
        if is_poisson and dispersion > _OVERDISPERSED and self._is_open("robust"):
            yield self._example("robust", True, "the counts are overdispersed; not with [privacy]")
            self.notes.append(
                f"The counts vary {dispersion:.1f} times as much as a Poisson model allows. For intervals that are "
                "wide enough, remove the # before robust."
            )

    def _knots(self, terms: Terms, name: str) -> list[float] | None:
        """Near the usual quantiles, and rounded so that none is a patient's own value."""
        cells = terms.cells(self._inputs, name)[:, 0]
        if len(cells := cells[~cells.isnan()].sort().values) < 10 * self._least:
            return None
        knots = [float(cells[round(part * (len(cells) - 1))]) for part in (0.1, 0.5, 0.9)]
        if knots[0] == knots[-1]:
            return None
        step = life_table.round_up((knots[-1] - knots[0]) / 10)
        rounded = sorted({_plain(round(knot / step) * step) for knot in knots})
        return rounded if len(rounded) == len(knots) else None

    def _fit(self, **options: Any) -> Fit:
        return self._algorithm.model_copy(update=self._chosen | options).fit()

    def _lost(self, terms: Terms) -> int:
        return int((~terms.is_complete(self._inputs)).sum())

    def _is_open(self, key: str) -> bool:
        return key in type(self._algorithm).model_fields and key not in self._algorithm.model_fields_set

    def _choose(self, key: str, value: Any, reason: str) -> None:
        self._chosen[key] = value
        self.lines += [f"# {reason}", f"{key} = {_toml(value)}"]

    def _example(self, key: str, value: Any, remark: str) -> str | None:
        return f"{f'{key} = {_toml(value)}':<{_ALIGNED - 2}}  # {remark}" if value and self._is_open(key) else None


def _withheld(fit: Fit, state: State) -> str | None:
    """A ridge is no cure for a term that is rare or constant, nor needed for columns that are missing together."""
    columns, steps = state.extra[COLUMNS], state.extra[STEP]
    names = fit.names()
    count = len(names) // len(fit.terms)
    usable = ~(columns["few"] | columns["unused"]).repeat(count) & ~steps["constant"] & fit.is_slope()
    is_indicator = torch.tensor([term.is_indicator for term in fit.terms.all]).repeat(count)
    for marks, what in ((steps["aliased"] & ~is_indicator, "are collinear"), (steps["separated"], "separate outcomes")):
        if found := [name for name, is_marked in zip(names, (marks & usable).tolist(), strict=True) if is_marked]:
            return f"These terms {what}: {', '.join(found[:8])}{', ...' * (len(found) > 8)}."
    return None if steps["converged"] else "It does not converge."


def _plain(number: float) -> float:
    number = float(f"{number:.12g}")
    return int(number) if number == math.floor(number) and abs(number) < 1e15 else number


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        pairs = (
            f"{key if re.fullmatch(r'[A-Za-z0-9_-]+', key) else _toml(key)} = {_toml(value[key])}" for key in value
        )
        return f"{{ {', '.join(pairs)} }}"
    return re.sub("[\x7f-\x9f]", lambda found: f"\\u{ord(found[0]):04x}", json.dumps(value, ensure_ascii=False))
