"""A label that counts events, over an exposure if there is one. The model's output is the logarithm of the rate."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedcore.api import InputError, Tensors, Total, Totals, Tuning
from fedcore_clients.scores.uncertainty import (
    MOST_NOISE,
    Interval,
    around_mean,
    around_positive,
    mean_sums,
    positive_limit,
)
from fedcore_clients.tables import Column, ColumnReader
from fedcore_clients.tables.columns import Floats
from fedcore_clients.tables.limits import MAX_NUMBER
from fedcore_clients.tables.spelling import count_of
from fedcore_clients.tabular.calibration import boost_for
from fedcore_clients.tabular.coefficients import Effects
from fedcore_clients.tabular.moments import Moments
from fedcore_clients.tabular.objective import Objective, Sums, entry
from fedcore_clients.tabular.regression import steady_rate
from fedcore_clients.tabular.small_cells import too_few

_STEEPEST = 2.0
"""In training, an expected count that passes the real and a typical one by this logarithm counts linearly."""
_RARE_DEVIATIONS = 4.0
"""Under DP, a residual is clipped only past a count that is this many deviations above the mean."""
_LEAST_DEVIANCE_BOUND = 8.0
_WILDEST, _SQUARES_UNIT = 1e10, 2.0**24
"""The largest excess that is scored, and the unit of exact squared errors. Their squares must still fit in a sum."""


class Rates(nn.Module):
    """Gives each row's log rate and then the scale of the residuals, since a loss sees only outputs."""

    offset: Tensor
    scale: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("offset", torch.zeros(1))
        self.register_buffer("scale", torch.ones(1))

    def forward(self, relative: Tensor) -> Tensor:
        return torch.cat([self.offset + relative, self.scale.expand_as(relative)], -1)


@dataclass(frozen=True)
class Count(Objective):
    """A target is (count, exposure)."""

    exposure: str | None
    exposure_column: Column
    clamp: bool

    def check(self) -> None:
        for name, column in self.outcomes().items():
            ends = [end for end in (column.min, column.max) if end is not None]
            if column.values or column.max == 0 or any(end < 0 or (name == self.label and end % 1) for end in ends):
                what = "a count is a whole number from 0 up" if name == self.label else "an exposure is above 0"
                raise ValueError(f"{what}. Write {_example(name)}.")

    def outcomes(self) -> dict[str, Column]:
        return {self.label: self.column} | ({self.exposure: self.exposure_column} if self.exposure else {})

    def described(self) -> dict[str, Column]:
        return {name: column.model_copy(update={"min": column.min or 0.0}) for name, column in self.outcomes().items()}

    def usable(self, name: str, values: Floats) -> NDArray[np.bool_]:
        return (values >= 0) & (values == values.round()) if name == self.label else values >= 1 / MAX_NUMBER

    def width(self) -> int:
        return 1

    def head(self) -> nn.Module:
        return Rates()

    def targets(self, reader: ColumnReader) -> Tensor:
        targets = np.ones((len(reader.table), 2), np.float32)
        for place, (name, column) in enumerate(self.described().items()):
            # Clamping would make a negative count 0, and hide it.
            if self.require_usable(reader, name, reader.unclamped(name, column)):
                targets[:, place] = reader.read({name: column})[name]
        return torch.from_numpy(targets) + 0.0

    def require_usable(self, reader: ColumnReader, name: str, values: Floats) -> bool:
        """Whether every number can be a count or an exposure. If not, that is among the table's problems."""
        if len(bad := reader.table.lines[~np.isnan(values) & ~self.usable(name, values)]):
            what = "the count is negative or has a fraction" if name == self.label else "the exposure is not above 0"
            cure = 'Correct the cell, or add it to the column\'s `missing` if it means "unknown".'
            if name == self.label:
                cure += ' For a measurement, set app.objective = "regression".'
            reader.table.findings.problem(
                f"{what}, in {count_of(len(bad), 'row')} from here on.", cure, int(bad[0]), name
            )
        return not len(bad)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Half the Poisson deviance."""
        logarithm, counts = _log_expected(outputs, targets), targets[:, 0].double()
        return logarithm.exp() - counts * (1 + logarithm) + counts.xlogy(counts)

    def training_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        (counts, exposures), scale = targets.to(outputs.dtype).unbind(1), outputs[:, 1].detach()
        logarithm, knee = outputs[:, 0] + exposures.log(), (counts + scale + 1).log() + _STEEPEST
        # The exponential's gradient has no bound, so one unlikely row could throw SGD off.
        expected = logarithm.minimum(knee).exp() * (1 + (logarithm - knee).relu())
        return (expected - counts * (1 + logarithm - counts.clamp(min=1).log())) / scale

    def statistics(self, private: bool) -> Sums:
        self._most(private)
        return {**self._moments().statistics(private, share=0.3)}

    def prepare(self, totals: Totals) -> Tensors:
        (count, *exposure), deviation = self._means(totals)
        scale = math.hypot(count, deviation)
        if most := self._most(any(totals.noise.values())):
            scale = min(count + _RARE_DEVIATIONS * deviation + 1, most)
        return {"offset": torch.tensor([math.log(count / math.prod(exposure))]), "scale": torch.tensor([scale])}

    def require_patients(self, totals: Totals) -> None:
        if self._moments().spread.rests_on_few(totals, totals.min_cell)[0]:
            raise too_few(totals.min_cell, f"differ from the rest in {self.label}")

    def tune(self, totals: Totals | None, noise: float) -> Tuning | None:
        if totals is None:
            return Tuning()
        # Over its scale, a count is like an event with this probability.
        share = self._means(totals)[0][0] / float(self.prepare(totals)["scale"])
        return Tuning(boost=boost_for(share, noise, most_pace=4.0))

    def clip_shares(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (_errors(outputs, targets).abs() / outputs[:, 1]).clamp(max=1)

    def metrics(self, private: bool) -> Sums:
        bounds, unit = self._bounds(private), 1.0 if private else _SQUARES_UNIT

        def deviance(outputs: Tensor, targets: Tensor) -> Tensor:
            return 2 * self.loss(outputs, targets)

        def products(outputs: Tensor, targets: Tensor) -> Tensor:
            counts, exposures = targets.double().unbind(1)
            parts = deviance(outputs, targets), counts, exposures, counts.xlogy(counts / exposures)
            terms = torch.stack([torch.ones_like(counts), *parts], 1)
            return (terms[:, :, None] * terms[:, None, :]).flatten(1)

        sums: Sums = {
            **mean_sums("deviance", deviance, bounds.get("deviance"), share=2.0),
            **mean_sums("absolute_error", lambda *batch: _errors(*batch).abs(), bounds.get("absolute_error")),
            **mean_sums("squared_error", lambda *batch: _errors(*batch) ** 2 / unit, bounds.get("squared_error")),
        }
        return sums if private else sums | {"products": Total(products, size=25)}

    def summarize(self, totals: Totals) -> dict[str, float]:
        deviance, absolute, squared = (
            max(float(totals.sums[name]) / totals.rows, 0.0) for name in ("deviance", "absolute_error", "squared_error")
        )
        unexplained = _unexplained(totals)
        explained = {"d2": 1 - unexplained[0]} if unexplained else {}
        return {"deviance": deviance, **explained, "mae": absolute, "rmse": _root(squared, totals)}

    def intervals(self, totals: Totals) -> dict[str, Interval]:
        bounds = self._bounds("products" not in totals.sums)
        deviance, absolute, (low, high) = (
            around_mean(totals, name, bounds.get(name, 0.0)) for name in ("deviance", "absolute_error", "squared_error")
        )
        found = {"deviance": deviance, "mae": absolute, "rmse": (_root(low, totals), _root(high, totals))}
        if unexplained := _unexplained(totals):
            low, high = around_positive(*unexplained)
            found["d2"] = (1 - high, 1 - low)
        return found if totals.rows > 1 else {}

    def noise_limits(self, totals: Totals) -> dict[str, float]:
        bounds, scores = self._bounds(True), self.summarize(totals)
        most = {"deviance": bounds["deviance"], "mae": bounds["absolute_error"], "rmse": bounds["absolute_error"]}
        return {name: positive_limit(scores[name], MOST_NOISE * bound) for name, bound in most.items()}

    def effects(self, weights: Tensor, state: Tensors) -> Effects:
        weights = weights.clone()
        weights[:, -1] += state["head.offset"]
        rate = f"the log of the expected {self.label}" + (f" per unit of {self.exposure}" if self.exposure else "")
        return Effects(weights, "Rate ratio", f"Coefficients are changes in {rate}, in each column's own units.")

    def predictions(self, outputs: Tensor) -> dict[str, list[Any]]:
        """For an exposure of 1."""
        return {"prediction": outputs[:, 0].double().exp().tolist()}

    def train_defaults(self, private: bool, columns: int, hidden: Sequence[int]) -> dict[str, Any]:
        return {"lr": (0.15 if hidden else 0.2) if private else steady_rate(columns, hidden)}

    def _moments(self) -> Moments:
        columns = list(self.described().values())
        return Moments("label", columns, lambda _, targets: targets[:, : len(columns)], self.clamp)

    def _means(self, totals: Totals) -> tuple[list[float], float]:
        """Each outcome column's mean, which is above 0, and the count's deviation."""
        found, noise = self._moments().estimate(totals), totals.noise["label.sums"]
        # A mean within its noise may be luck, and would give a wild logarithm.
        least = [noise * (column.max or 0.0) / 2 / totals.rows for column in self.described().values()]
        means = [max(pair) for pair in zip(found.mean.tolist(), least, strict=True)]
        return [mean or 1.0 for mean in means], float(found.deviation[0])

    def _bounds(self, private: bool) -> dict[str, float]:
        if not (most := self._most(private)):
            return {}
        return {"deviance": max(most, _LEAST_DEVIANCE_BOUND), "absolute_error": most, "squared_error": most**2}

    def _most(self, private: bool) -> float | None:
        """Under DP, the largest count."""
        if private and (unbounded := [name for name, column in self.outcomes().items() if column.max is None]):
            raise InputError(
                "app.columns: with [privacy] a count and its exposure need a range, so that noise can hide any one "
                "row.\nAdd under [app.columns]:\n" + "\n".join(map(_example, unbounded))
            )
        return self.column.max if private else None


def _log_expected(outputs: Tensor, targets: Tensor) -> Tensor:
    counts, exposures = targets.double().unbind(1)
    return (outputs[:, 0].double() + exposures.log()).minimum((counts + _WILDEST).log())


def _errors(outputs: Tensor, targets: Tensor) -> Tensor:
    return _log_expected(outputs, targets).exp() - targets[:, 0]


def _root(squared_error: float, totals: Totals) -> float:
    return math.sqrt(squared_error * (_SQUARES_UNIT if "products" in totals.sums else 1.0))


def _unexplained(totals: Totals) -> tuple[float, float] | None:
    """The deviance over that of one rate for all the rows, and its relative error by the delta method."""
    if "products" not in totals.sums or totals.rows < 2:
        return None
    moments = totals.sums["products"].reshape(5, 5) / totals.rows
    _, deviance, count, exposure, saturated = moments[0].tolist()
    if min(deviance, count, exposure) <= 0:
        return None
    log_rate = math.log(count / exposure)
    if (null := saturated - count * log_rate) <= 1e-9 * count:
        return None
    covariance = (moments - moments[0].outer(moments[0]))[1:, 1:] / (totals.rows - 1)
    slopes = moments.new_tensor([1 / deviance, (log_rate + 1) / null, -count / exposure / null, -1 / null])
    return deviance / (2 * null), float((slopes @ covariance @ slopes).clamp(min=0).sqrt())


def _example(name: str) -> str:
    return entry(name, "min = 0, max = HIGHEST")
