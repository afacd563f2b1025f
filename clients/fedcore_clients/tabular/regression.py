"""A label that is a number. Training is in standardised units, and all that a person sees is in the label's own."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fedcore.api import InputError, Tensors, Total, Totals
from fedcore_clients.scores.uncertainty import MOST_NOISE, Interval, around_bounded, around_positive, positive_limit
from fedcore_clients.tables import ColumnReader
from fedcore_clients.tabular.coefficients import Effects
from fedcore_clients.tabular.moments import Estimate, Moments
from fedcore_clients.tabular.objective import Objective, Sums, entry
from fedcore_clients.tabular.small_cells import too_few

_LOSS_BOUND = 4.0


class LabelUnits(nn.Module):
    """Gives (prediction, label's mean, label's scale) for each row, since a loss or a metric sees only outputs."""

    mean: Tensor
    scale: Tensor

    def __init__(self, buffers: Tensors) -> None:
        super().__init__()
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer)

    def forward(self, standard: Tensor) -> Tensor:
        prediction = self.mean + self.scale * standard
        return torch.cat([prediction, self.mean.expand_as(standard), self.scale.expand_as(standard)], -1)


@dataclass(frozen=True)
class Regression(Objective):
    clamp: bool

    def check(self) -> None:
        if self.column.values is not None:
            raise ValueError(
                f'a regression label is a number. Write {self._example()}, or set app.objective = "multiclass".'
            )

    def width(self) -> int:
        return 1

    def head(self) -> nn.Module:
        return LabelUnits(_buffers(self._moments().prior()))

    def targets(self, reader: ColumnReader) -> Tensor:
        return torch.from_numpy(reader.read({self.label: self.column})[self.label]).float() + 0.0

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return ((outputs[:, 0] - targets) / outputs[:, 2]) ** 2 / 2

    def statistics(self, private: bool) -> Sums:
        self._unit(private)
        return {**self._moments().statistics(private, share=0.3)}

    def prepare(self, totals: Totals) -> Tensors:
        return _buffers(self._moments().estimate(totals))

    def require_patients(self, totals: Totals) -> None:
        if self._moments().spread.rests_on_few(totals, totals.min_cell):
            raise too_few(totals.min_cell, f"differ from the rest in {self.label}")

    def metrics(self, private: bool) -> Sums:
        unit, bound = self._unit(private), 1.0 if private else None

        def error(outputs: Tensor, targets: Tensor) -> Tensor:
            return (outputs[:, 0].double() - targets) / unit

        def spread(outputs: Tensor, targets: Tensor) -> Tensor:
            # Measured from the training mean, so that a large mean does not cancel the variance away.
            return (targets - outputs[:, 1].double()) / unit

        def products(outputs: Tensor, targets: Tensor) -> Tensor:
            # In deviations of the label, so that fourth powers stay within what a sum can hold.
            miss, label = (each(outputs, targets) / outputs[:, 2] for each in (error, spread))
            terms = torch.stack([torch.ones_like(miss), miss**2, miss.abs(), label, label**2], 1)
            return (terms[:, :, None] * terms[:, None, :]).flatten(1)

        sums: Sums = {
            "squared_error": Total(lambda *batch: error(*batch) ** 2, bound=bound, share=4.0),
            "absolute_error": Total(lambda *batch: error(*batch).abs(), bound=bound),
            "label": Total(spread, bound=bound, share=0.5),
            "squared_label": Total(lambda *batch: spread(*batch) ** 2, bound=bound, share=2.0),
            "loss": Total(self.loss, bound=_LOSS_BOUND if private else None, share=0.5),
        }
        return sums if private else sums | {"products": Total(products, size=25)}

    def summarize(self, totals: Totals) -> dict[str, float]:
        unit = self._unit(any(totals.noise.values()))
        mean = {name: float(total) / totals.rows for name, total in totals.sums.items() if name != "products"}
        squared_error, variance = max(mean["squared_error"], 0.0), mean["squared_label"] - mean["label"] ** 2
        scores = {"rmse": unit * math.sqrt(squared_error), "mae": unit * max(mean["absolute_error"], 0.0)}
        if variance > 1e-9 * abs(mean["squared_label"]):
            scores["r2"] = 1 - squared_error / variance
        return scores | {"loss": max(mean["loss"], 0.0)}

    def intervals(self, totals: Totals) -> dict[str, Interval]:
        scores = self.summarize(totals)
        if "products" not in totals.sums:
            return self._bounded_intervals(totals, scores)
        if totals.rows < 2 or not scores["rmse"]:
            return {}
        moments = totals.sums["products"].reshape(5, 5) / totals.rows
        _, squared, absolute, label, label_squared = moments[0]
        covariance = (moments - moments[0].outer(moments[0]))[1:, 1:] / (totals.rows - 1)

        def relative(*slopes: Tensor | float) -> float:
            """The delta method, given the slopes of a score's logarithm in those four means."""
            gradient = moments.new_tensor([float(slope) for slope in slopes])
            return float((gradient @ covariance @ gradient).clamp(min=0).sqrt())

        found = {
            "rmse": around_positive(scores["rmse"], relative(0.5 / squared, 0, 0, 0)),
            "mae": around_positive(scores["mae"], relative(0, 1 / absolute, 0, 0)),
            "loss": around_positive(scores["loss"], relative(1 / squared, 0, 0, 0)),
        }
        if "r2" in scores:
            variance = label_squared - label**2
            low, high = around_positive(1 - scores["r2"], relative(1 / squared, 0, 2 * label / variance, -1 / variance))
            found["r2"] = (1 - high, 1 - low)
        return found

    def noise_limits(self, totals: Totals) -> dict[str, float]:
        scores, most = self.summarize(totals), MOST_NOISE * self._unit(True)
        errors = {name: positive_limit(scores[name], most) for name in ("rmse", "mae")}
        return errors | {"r2": 2 * MOST_NOISE, "loss": positive_limit(scores["loss"], 2 * MOST_NOISE)}

    def effects(self, weights: Tensor, state: Tensors) -> Effects:
        weights = weights * state["head.scale"]
        weights[:, -1] += state["head.mean"]
        note = f"Coefficients are changes in {self.label}, in its units and each column's own."
        return Effects(weights, None, note, unit=float(state["head.scale"]))

    def predictions(self, outputs: Tensor) -> dict[str, list[Any]]:
        return {"prediction": outputs[:, 0].tolist()}

    def train_defaults(self, private: bool, columns: int, hidden: Sequence[int]) -> dict[str, Any]:
        return {"lr": (0.07 if hidden else 0.1) if private else steady_rate(columns, hidden)}

    def _bounded_intervals(self, totals: Totals, scores: dict[str, float]) -> dict[str, Interval]:
        """Under DP there are no sums of higher powers, so variances are taken as the largest that the caps allow."""
        unit, rows = self._unit(True), totals.rows
        low, high = around_bounded((scores["rmse"] / unit) ** 2, 1.0, rows)
        found = {
            "rmse": (unit * math.sqrt(low), unit * math.sqrt(high)),
            "mae": around_bounded(scores["mae"], unit, rows),
            "loss": around_bounded(scores["loss"], _LOSS_BOUND, rows),
        }
        if "r2" in scores:
            variance = float(totals.sums["squared_label"] / rows - (totals.sums["label"] / rows) ** 2)
            least, most = around_bounded(variance, 1.0, rows)
            found["r2"] = (1 - high / max(least, 1e-12), 1 - low / most)
        return found

    def _moments(self) -> Moments:
        return Moments("label", [self.column], lambda _, targets: targets[:, None], self.clamp)

    def _unit(self, private: bool) -> float:
        """What errors are measured in. Under DP it is half the range, and the rare error beyond that is clipped."""
        if not private:
            return 1.0
        if self.column.range is None:
            raise InputError(
                f'app.columns: with [privacy] the label "{self.label}" needs a range, so that noise can hide any one '
                f"row.\nAdd it under [app.columns]: {self._example()}"
            )
        low, high = self.column.range
        return (high - low) / 2

    def _example(self) -> str:
        return entry(self.label, "min = LOWEST, max = HIGHEST")


def steady_rate(columns: int, hidden: Sequence[int]) -> float:
    # SGD on a squared error diverges above 2 / curvature. Standardised columns that all move together have a
    # curvature of their number; a fresh MLP passes on about a tenth of that, and adds as much of its width.
    curvature = max(columns, *hidden) / 8 if hidden else columns + 1
    return min(0.1, float(f"{1 / curvature:.2g}"))


def _buffers(label: Estimate) -> Tensors:
    constant = torch.where(label.mean == 0, 1.0, label.mean.abs())
    return {"mean": label.mean.float(), "scale": torch.where(label.deviation > 0, label.deviation, constant).float()}
