"""Survival analysis: a proportional hazards model, Kaplan-Meier curves, and the risk by a stated time."""

import math
from collections.abc import Mapping, Sequence

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from fedcore.api import Exhibit, Histogram, InputError, Methods, Query, State, Target, Tensors, Total, Totals
from fedcore_algorithms import life_table
from fedcore_algorithms.curves import Curves
from fedcore_algorithms.families import LARGEST_LOG, Family
from fedcore_algorithms.fit import COLUMNS, STEP
from fedcore_algorithms.hazards import INTERVALS, DiscreteTime, Stratified, elapsed
from fedcore_algorithms.regression import Regression, require_among

CURVES, BASELINE = "curves", "baseline"
_GRID, _PIECES, _MOST_GROUPS = 200, 20, 12
"""Without DP: the most intervals of the grid, and of the baseline hazard."""
_CURVES_SHARE = 0.15


class Cox(Regression):
    """Cox regression stratified by client, with Kaplan-Meier curves. Under DP, a model in discrete time."""

    by: str | None = Field(
        None, description="A category with a Kaplan-Meier curve for each value, and a log-rank test."
    )
    grid: float | None = Field(
        None,
        gt=0,
        description="Without DP: the step of the curves' 200 times. By default a round hundredth of the follow-up.",
    )
    horizon: float | None = Field(
        None, gt=0, description="The time by which `predict` gives the risk: by default near the middle of follow-up."
    )

    def family(self, target: Target) -> Family:
        if target.kind != "survival":
            raise InputError(
                'algorithm.name: cox models the time to an event.\nSet app.objective = "survival" and app.time, or '
                'write name = "glm".'
            )
        return (DiscreteTime if self.job.privacy else Stratified)(target)

    def queries(self) -> Mapping[str, Query]:
        fit, private = super().queries(), self.job.privacy is not None
        if private and self.grid:
            raise InputError(f"algorithm.grid: under DP the time's range is cut into {INTERVALS} steps.\nRemove it.")
        counts = {"counts": Histogram(size=len(self._groups()) * math.prod(self._shape()) + 1)}
        purpose = "count events and censored rows on a grid of times"
        curves = Query(self.tally, counts, first=True, share=_CURVES_SHARE, rows_share=0.005, purpose=purpose)
        baseline = Query(self.exposure, {"exposure": Total(size=_PIECES)}, purpose="give the baseline hazard, once")
        return {COLUMNS: fit[COLUMNS], CURVES: curves, STEP: fit[STEP]} | ({} if private else {BASELINE: baseline})

    def ask(self, state: State, query: str) -> State | None:
        if query == CURVES:
            return State({}, {CURVES: {"step": self._step(state)}})
        if query != BASELINE:
            return super().ask(state, query)
        steps = state.extra[STEP]
        if state.model["hazards"].any() or not (steps["converged"] or steps["count"] >= self.job.rounds):
            return None
        ends, _ = self._pieces(state)
        return State(state.model | {"ends": functional.pad(ends, (0, _PIECES - len(ends)), value=float(ends[-1]))})

    def tally(self, given: State, inputs: Tensor, targets: Tensor) -> Tensors:
        """On a client. The last bin is for rows outside the analysis."""
        terms, (intervals, kinds) = self.fit().terms, self._shape()
        group = terms.cells(inputs, self.by)[:, 0] if self.by else inputs.new_zeros(len(inputs))
        cells = life_table.cells(targets, given.extra[CURVES]["step"], intervals - 1, kinds == life_table.KINDS)
        bins = group.nan_to_num(len(self._groups()) - 1).long() * intervals * kinds + cells
        return {"counts": bins.where(terms.is_complete(inputs), len(self._groups()) * intervals * kinds)}

    def exposure(self, given: State, inputs: Tensor, targets: Tensor) -> Tensors:
        """On a client: how much of each interval a row lasted, weighted by its relative hazard."""
        weights = self._risks(given.model, inputs).clamp(max=LARGEST_LOG).exp() * self.fit().terms.is_complete(inputs)
        return {"exposure": weights[:, None] * elapsed(targets[:, 1].double(), given.model["ends"])}

    def update(self, state: State, query: str, totals: Totals) -> State:
        if query == CURVES:
            counts = totals.sums["counts"][:-1].reshape(-1, *self._shape())
            padded = functional.pad(counts, (0, life_table.KINDS - counts.shape[2]))
            noise = counts.new_tensor(totals.noise["counts"])
            return State(state.model, state.extra | {CURVES: {"counts": padded, "noise": noise}})
        if query == BASELINE:
            ends, events = self._pieces(state)
            hazards = events / totals.sums["exposure"][: len(ends)].clamp(min=1e-12)
            return State(state.model | {"ends": ends, "hazards": hazards}, state.extra)
        after = super().update(state, query, totals)
        return State(after.model, state.extra | after.extra)

    def predict(self, model: Tensors, inputs: Tensor) -> Mapping[str, Tensor]:
        ends, last = model["ends"], float(model["ends"][-1])
        if not model["hazards"].any():
            raise InputError("This run has not yet fitted its baseline hazard.\nFinish it with --resume.")
        time = ends.new_tensor([self.horizon or life_table.round_up(last / 3)])
        if time > last:
            raise InputError(
                f"algorithm.horizon: {float(time):g} is past {last:g}, after which too few events were seen.\nLower it."
            )
        risks = self._risks(model, inputs)
        built_up = risks.exp() * (elapsed(time, ends) @ model["hazards"])
        return {"prediction": -(-built_up).expm1(), "by_time": time.expand(len(inputs)), "risk_score": risks}

    def exhibits(self, state: State, totals: Mapping[str, Totals]) -> Sequence[Exhibit | str]:
        estimates, *others, methods = super().exhibits(state, totals)
        assert isinstance(methods, Methods)
        curves, time = self._curves(state), list(self.job.app.target().columns)[1]
        test = f" by {self.by}, which were compared by a log-rank test on the same grid" * bool(self.by)
        text = f"Survival was estimated by Kaplan-Meier curves on a grid with steps of {curves.step:g}{test}."
        if self.job.privacy:
            text = (
                f"In place of Cox's model, it has one baseline hazard for all clients, in {INTERVALS} intervals. {text}"
            )
        figure = curves.figure(self._groups(), time, self.by)
        return [estimates, figure, *others, Methods(text=f"{methods.text} {text}")]

    def _risks(self, model: Tensors, inputs: Tensor) -> Tensor:
        return self.fit().terms.matrix(inputs, model["fill"]) @ model["beta"][0]

    def _groups(self) -> list[str]:
        """The last is for rows whose group is missing, if the analysis has any."""
        if self.by is None:
            return ["All"]
        features, terms = self.job.app.features(), self.fit().terms
        small = [name for name, each in features.items() if 1 < len(each.values or ()) <= _MOST_GROUPS]
        require_among("by", [self.by], small)
        may_lack = self.by in terms.indicated or self.by not in terms.columns
        return [*(features[self.by].values or ()), *["(missing)"] * may_lack]

    def _shape(self) -> tuple[int, int]:
        """Of a group's counts."""
        return (INTERVALS + 1, 2) if self.job.privacy else (_GRID + 1, life_table.KINDS)

    def _step(self, state: State) -> Tensor:
        means, family = state.extra[COLUMNS]["means"], self.fit().family
        if self.job.privacy:
            return means.new_tensor(family.range_of(1)[1] / INTERVALS)
        _, agreed = list(family.target.columns.values())[1].range or (0.0, math.inf)
        longest = min(agreed, float(means[1] + 4 * (means[2] - means[1] ** 2).abs().sqrt())) or 1.0
        return means.new_tensor(self.grid or life_table.round_up(2 * longest / _GRID))

    def _curves(self, state: State) -> Curves:
        columns, found, step = state.extra[COLUMNS], state.extra[CURVES], float(self._step(state))
        if self.job.privacy:
            return Curves(found["counts"], step, float(found["noise"]), min_cell=0, rows_each=1.0)
        return Curves(
            found["counts"], step, 0.0, int(columns["min_cell"]), float(columns["rows"] / columns["patients"])
        )

    def _pieces(self, state: State) -> tuple[Tensor, Tensor]:
        """The ends of the baseline's intervals, and their events. None has few: the last takes in those left over."""
        curves = self._curves(state)
        events = curves.counts[:, :-1, ::2].sum((0, 2))
        places = life_table.joined(events.tolist(), max(curves.least, float(events.sum()) / _PIECES, 1))
        # The last event's time is one patient's, so the end is rounded.
        last = float(events.nonzero().max() + 1) if events.any() else _GRID
        coarse = life_table.round_up(last / 10)
        places[-1:] = [min(round(math.ceil(last / coarse) * coarse), _GRID) - 1]
        by_then = events.cumsum(0)[places]
        return (torch.tensor(places).double() + 1) * curves.step, by_then.diff(prepend=by_then.new_zeros(1))
