"""Time to an event, by proportional hazards that are constant within intervals (a piecewise exponential model).

Unlike Cox's partial likelihood, its loss concerns one row at a time, so it holds under DP and adds across clients.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedcore.api import Curve, Histogram, InputError, Table, Tensors, Totals, Tuning
from fedcore_clients.scores.noisy_ranking import Bins, Ranking
from fedcore_clients.scores.ranking import fine_edges
from fedcore_clients.scores.suppression import HIDDEN, is_small, legend
from fedcore_clients.scores.uncertainty import (
    Interval,
    Z,
    around_share,
    mean_and_error,
    mean_sums,
    standard_error,
    unit_interval,
)
from fedcore_clients.tables import Column, ColumnReader
from fedcore_clients.tables.columns import KEPT, Floats
from fedcore_clients.tables.spelling import count_of
from fedcore_clients.tabular import small_cells
from fedcore_clients.tabular.binary import Binary
from fedcore_clients.tabular.calibration import boost_for, shares_of
from fedcore_clients.tabular.coefficients import Effects
from fedcore_clients.tabular.concordance import concordance, noisy_concordance, pairs
from fedcore_clients.tabular.encoding import PRIVATE_NORM
from fedcore_clients.tabular.objective import Objective, Sums, entry
from fedcore_clients.tabular.timeline import INTERVALS, Timeline, elapsed

_TIMES, _NOISY_TIMES = 16 * INTERVALS + 1, INTERVALS + 1
"""How many bins of time there are. The last is for what outlasts the intervals."""
_RISK_BINS, _RISK_REACH = 128, 12.0
_NOISY = Bins("order", count=14, width=0.5, knee=2.0, parts=16, earlier_edges=(-1.2, -0.5, 0, 0.5, 1.2))
_LARGEST_RESIDUAL = 2.0
"""Under DP, the rare row that outlives more hazard than this is clipped, so that the others keep their weight."""
_STEEPEST = 2.0
"""Past this logarithm, a row's cumulative hazard counts linearly. A right model puts one row in 1,600 there."""


class Hazards(nn.Module):
    """Gives each row's risk score, the baseline's log hazard over each interval, and the intervals' ends."""

    ends: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("ends", torch.arange(1.0, INTERVALS + 1))
        # A layer, and not a bare parameter, so that it has a gradient for each example.
        self.baseline = nn.Linear(1, INTERVALS, bias=False)
        nn.init.constant_(self.baseline.weight, -math.log(INTERVALS))

    def forward(self, risk: Tensor) -> Tensor:
        baseline = self.baseline(torch.ones_like(risk))
        return torch.cat([risk, baseline, self.ends.expand_as(baseline)], -1)


@dataclass(frozen=True)
class Survival(Objective):
    """A target is (event, time)."""

    time: str
    time_column: Column

    def check(self) -> None:
        values, time = self.column.values, self.time_column
        if self.column.min is not None or self.column.max is not None or (values and len(values) != 2):
            example = entry(self.label, 'values = ["CENSORED", "EVENT"]')
            raise ValueError(f"a survival label says whether the event happened, the event last. Write {example}.")
        if time.values is not None or (time.min or 0) < 0 or (time.max is not None and time.max <= 0):
            raise ValueError(f"a survival time is a number from 0 up. Write {self._example()}.")

    def outcomes(self) -> dict[str, Column]:
        return {self.label: self.column, self.time: self.time_column}

    def described(self) -> dict[str, Column]:
        least = self.time_column.min or 0.0
        return self._event().described() | {self.time: self.time_column.model_copy(update={"min": least})}

    def usable(self, name: str, values: Floats) -> NDArray[np.bool_]:
        return values >= 0

    def width(self) -> int:
        return 1

    def head(self) -> nn.Module:
        return Hazards()

    def targets(self, reader: ColumnReader) -> Tensor:
        events, table = self._event().targets(reader).float(), reader.table
        times = reader.read({self.time: self.time_column.model_copy(update={"max": None})})[self.time]
        if len(early := np.flatnonzero(times < 0)):
            problem = f"the time is negative, in {count_of(len(early), 'row')} from here on."
            cure = 'Correct the cell, or add it to the column\'s `missing` if it means "unknown".'
            table.findings.problem(problem, cure, int(table.lines[early[0]]), self.time)
        longest = self.time_column.max or math.inf
        # An event after the longest time had not happened by then.
        beyond, moved = times > longest, reader.moved(times, self.described()[self.time])
        reader.note_outside(self.time, KEPT, beyond & ~moved, f"above {longest:g}")
        if len(late := np.flatnonzero(beyond & moved)):
            first = f"first: line {table.lines[late[0]]}"
            table.findings.note(
                f"{count_of(len(late), 'time')} above {longest:g}, and censored there ({first}).", self.time
            )
            events[late], times[late] = 0.0, longest
        return torch.stack([events, torch.from_numpy(times).float() + 0.0], 1)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        risk, baseline, ends = _parts(outputs)
        events, times = targets.unbind(1)
        passed = elapsed(times, ends.detach())
        built_up = risk[:, 0] + (passed * baseline.exp()).sum(1).clamp(min=1e-30).log()
        # The exponential's gradient has no bound, so one unlikely row could throw SGD off.
        cumulative = built_up.clamp(max=_STEEPEST).exp() * (1 + (built_up - _STEEPEST).relu())
        interval = (times[:, None] > ends[:, :-1]).sum(1, keepdim=True)
        loss: Tensor = cumulative - events * (risk + baseline.gather(1, interval))[:, 0]
        return loss

    def statistics(self, private: bool) -> Sums:
        return {"times": self._timeline(private).histogram()}

    def patient_counts(self) -> Sums:
        return {**small_cells.outcomes(2)}

    def require_patients(self, totals: Totals) -> None:
        if is_small(float(totals.sums[small_cells.OUTCOMES][1]), totals.min_cell):
            raise small_cells.too_few(totals.min_cell, "had the event")

    def withheld(self, totals: Totals) -> Collection[str]:
        return ("c_index",) if is_small(float(totals.sums[small_cells.OUTCOMES][1]), totals.min_cell) else ()

    def prepare(self, totals: Totals) -> Tensors:
        noise = totals.noise["times"]
        return self._timeline(noise > 0).fit(totals.sums["times"], noise, self._least_events(totals))

    def tune(self, totals: Totals | None, noise: float) -> Tuning | None:
        if totals is None:
            return Tuning()
        counts = totals.sums["times"].reshape(2, -1)
        _, events = shares_of(counts.sum(1), totals.noise["times"] * math.sqrt(counts.shape[1])).tolist()
        # The baseline's shape is slow to learn, so the steps may be longer than a classifier's.
        return Tuning(boost=boost_for(events, noise, most_pace=12.0))

    def clip_shares(self, outputs: Tensor, targets: Tensor) -> Tensor:
        risk, baseline, ends = _parts(outputs.double())
        events, times = targets.double().unbind(1)
        hazards, interval = (risk + baseline).exp(), (times[:, None] > ends[:, :-1]).sum(1, keepdim=True)
        errors = (elapsed(times, ends) * hazards).scatter_add(1, interval, -events[:, None])
        # The longest gradients are those of an event at once, and of a row that outlasts all the intervals.
        outlasting: Tensor = _gradient_length(hazards) * (_LARGEST_RESIDUAL / hazards.sum(1)).clamp(max=1)
        return _gradient_length(errors) / outlasting.maximum(_gradient_length(hazards.new_ones(1, 1)))

    def metrics(self, private: bool) -> Sums:
        times = _NOISY_TIMES if private else _TIMES

        def event_and_time(outputs: Tensor, targets: Tensor) -> Tensor:
            progress = elapsed(targets[:, 1].double(), _parts(outputs)[2].double()).mean(1)
            return (targets[:, 0] > 0.5) * times + (progress * (times - 1)).floor().nan_to_num(0.0).long()

        if private:
            return {**_NOISY.histograms(lambda outputs: outputs[:, 0], event_and_time, 2 * times, share=1.0)}
        edges = fine_edges(_RISK_BINS, _RISK_REACH)

        def cell(outputs: Tensor, targets: Tensor) -> Tensor:
            risk = torch.bucketize(outputs[:, 0].double().contiguous(), edges)
            return event_and_time(outputs, targets) * _RISK_BINS + risk

        return {"order": Histogram(cell, size=2 * times * _RISK_BINS), **mean_sums("loss", self.loss, None)}

    def summarize(self, totals: Totals) -> dict[str, float]:
        private = _NOISY.made(totals)
        index = _noisy_ranking(totals).score if private else concordance(_cells(totals))
        scores = {} if index is None else {"c_index": unit_interval(index)}
        return scores if private else scores | {"loss": float(totals.sums["loss"]) / totals.rows}

    def intervals(self, totals: Totals) -> dict[str, Interval]:
        if _NOISY.made(totals):
            noisy = _noisy_ranking(totals)
            return {} if noisy.score is None else {"c_index": noisy.interval(float(noisy.counts.wide[1].sum()))}
        counts, intervals = _cells(totals), {}
        if (index := self.summarize(totals).get("c_index")) is not None:
            error = standard_error(lambda weights: torch.div(*pairs(weights)), counts)
            intervals["c_index"] = around_share(index, error, float(counts[1].sum()))
        mean, error = mean_and_error(totals, "loss")
        return intervals | {"loss": (mean - Z * error, mean + Z * error)}

    def noise_limits(self, totals: Totals) -> dict[str, float]:
        return {"c_index": _noisy_ranking(totals).noise_limit()}

    def exhibits(self, state: Tensors, totals: Totals | None, min_cell: int) -> list[Curve | Table]:
        curves = [self._baseline(state)] if "head.ends" in state else []
        if totals is None:
            return [*curves]
        cells = _cells(totals)
        censored, events = cells.sum((1, 2)).round().clamp(min=0).long().tolist()
        noise = totals.noise["order"] * math.sqrt(int(cells.count_nonzero()) / 2)
        note = f"Each count has DP noise of about ±{noise:.0f}." if noise else ""
        patients = totals.sums.get(small_cells.OUTCOMES, torch.tensor([censored, events]))
        if any(is_small(count, min_cell) for count in patients.tolist()):
            events, censored, note = HIDDEN, HIDDEN, legend(min_cell)
        rows: list[list[str | float]] = [["Event", events], ["Censored", censored]]
        return [*curves, Table(title="Outcomes scored", columns=["Outcome", "Rows"], rows=rows, note=note)]

    def effects(self, weights: Tensor, state: Tensors) -> Effects:
        return Effects(
            weights, "Hazard ratio", "Coefficients are changes in the log hazard, in each column's own units."
        )

    def predictions(self, outputs: Tensor) -> dict[str, list[Any]]:
        return {"prediction": outputs[:, 0].tolist()}

    def train_defaults(self, private: bool, columns: int, hidden: Sequence[int]) -> dict[str, Any]:
        return {"lr": 0.1 if private else 0.05}

    def _baseline(self, state: Tensors) -> Curve:
        ends, hazards = state["head.ends"].double(), state["head.baseline.weight"].double().exp()[:, 0]
        knots = torch.cat([ends.new_zeros(1), ends])
        times = torch.cat(
            [torch.lerp(knots[:-1, None], knots[1:, None], torch.arange(8).double() / 8).ravel(), ends[-1:]]
        )
        return Curve(
            title="Baseline survival",
            x_label=self.time,
            y_label="Share without the event",
            x=times.tolist(),
            y=(-elapsed(times, ends[None]) @ hazards).exp().tolist(),
            note="The model's curve for a risk score of 0. For another score, raise it to the power exp(score).",
        )

    def _least_events(self, totals: Totals) -> float:
        """How many events `min_cell` patients have, on average."""
        if totals.min_cell <= 1:
            return 0.0
        events, patients = totals.sums["times"].chunk(2)[1].sum(), totals.sums[small_cells.OUTCOMES][1]
        return totals.min_cell * float((events / patients.clamp(min=1)).clamp(min=1))

    def _event(self) -> Binary:
        return Binary(self.label, self.column)

    def _timeline(self, private: bool) -> Timeline:
        if not private:
            return Timeline.fine()
        if self.time_column.max is None:
            raise InputError(
                f'app.columns: with [privacy] the time "{self.time}" needs a range, since it cannot be read from the '
                f"data.\nAdd it under [app.columns]: {self._example()}"
            )
        return Timeline.coarse(self.time_column.max)

    def _example(self) -> str:
        return entry(self.time, "min = 0, max = LONGEST")


def _parts(outputs: Tensor) -> tuple[Tensor, ...]:
    """The risk score, each interval's log hazard, and each one's end. An algorithm's model may have any number."""
    return outputs[:, :1], *outputs[:, 1:].chunk(2, 1)


def _gradient_length(errors: Tensor) -> Tensor:
    """For a row with typical features, given the gradient of each interval's log hazard."""
    return torch.sqrt((PRIVATE_NORM**2 + 1) * errors.sum(1) ** 2 + errors.square().sum(1))


def _noisy_ranking(totals: Totals) -> Ranking:
    return noisy_concordance(_NOISY.read(totals, _NOISY_TIMES))


def _cells(totals: Totals) -> Tensor:
    if _NOISY.made(totals):
        return _NOISY.read(totals, _NOISY_TIMES).wide
    return totals.sums["order"].reshape(2, _TIMES, -1)
