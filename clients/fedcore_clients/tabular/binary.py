"""A label with two classes. The model's one output is the logit of the second."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fedcore.api import Curve, Histogram, Table, Tensors, Totals
from fedcore_clients.scores import diagnostics, ranking
from fedcore_clients.scores.classes import class_noise_limits, mean_loss
from fedcore_clients.scores.noisy_ranking import Bins, Ranking
from fedcore_clients.scores.uncertainty import (
    Interval,
    around_mean,
    by_patient,
    mean_sums,
    unit_interval,
    wilson,
)
from fedcore_clients.tables import Column, ColumnReader, Value, Vocabulary, spell
from fedcore_clients.tables.spelling import NO_YES
from fedcore_clients.tabular.classifier import Classifier
from fedcore_clients.tabular.coefficients import Effects
from fedcore_clients.tabular.objective import Sums, entry

_BINS = 2048
_NOISY = Bins(
    "scores", count=24, width=0.7, knee=4.0, parts=32, earlier_edges=(-3.5, -2.2, -1.3, -0.6, 0, 0.6, 1.3, 2.2, 3.5)
)
_LOSS_BOUND = 4.0


@dataclass(frozen=True)
class Binary(Classifier):
    threshold: float = 0.5

    def check(self) -> None:
        values = self.column.values
        if self.column.min is not None or self.column.max is not None or (values and len(values) != 2):
            raise ValueError(
                f"a binary label has two values, the positive one last. Write {self._example()}, or set "
                f'app.objective to "{"multiclass" if values else "regression"}".'
            )
        self._check_weights(2)

    def described(self) -> dict[str, Column]:
        return {self.label: self.column if self.column.values else Column(values=(0, 1))}

    def width(self) -> int:
        return 1

    def targets(self, reader: ColumnReader) -> Tensor:
        if self.column.values:
            classes = reader.read({self.label: self.column})[self.label]
        else:
            cure = (
                f"Correct the cell, or name the two classes in [app.columns], the positive one last: "
                f'{self._example()}. For other labels set app.objective to "multiclass" or "regression".'
            )
            classes = reader.choices(self.label, NO_YES, self.column.missing, cure)
        return torch.from_numpy(classes).nan_to_num(0.0).long()

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(outputs[:, 0], targets.to(outputs.dtype), reduction="none")

    def metrics(self, private: bool) -> Sums:
        means = {
            **mean_sums("loss", self.loss, _LOSS_BOUND if private else None),
            **mean_sums("brier", _squared_error, 1.0 if private else None, share=0.5),
        }
        # The score's bins have an edge at a half, and at no other threshold.
        cells = {} if self.threshold == 0.5 else {"confusion": Histogram(self._cell, size=4, share=2.0)}
        if private:
            bins = _NOISY.histograms(lambda outputs: outputs[:, 0], lambda _, targets: targets.long(), 2, share=12.0)
            return {**bins, **means, **cells}
        edges = ranking.fine_edges(_BINS)
        return {
            "scores": Histogram(lambda outputs, targets: ranking.bin_of(outputs[:, 0], targets, edges), size=2 * _BINS),
            **means,
            **cells,
            "confusion.patients": Histogram(self._cell, size=4, distinct=True),
        }

    def summarize(self, totals: Totals) -> dict[str, float]:
        counts, scores = totals.sums["scores"], {}
        if _NOISY.made(totals):
            noisy = _noisy_ranking(totals)
            counts, scores = noisy.counts.wide, {} if noisy.score is None else {"auroc": noisy.score}
        elif (area := ranking.auroc(counts)) is not None:
            scores = {"auroc": area, "auprc": unit_interval(float(ranking.average_precision(counts)))}
        cells = totals.sums.get("confusion", counts).reshape(2, 2, -1).sum(2)
        accuracy = unit_interval(float(cells.trace() / cells.sum().clamp(min=1)))
        return scores | {"accuracy": accuracy, "loss": mean_loss(totals)}

    def intervals(self, totals: Totals) -> dict[str, Interval]:
        counts, scores = totals.sums["scores"], self.summarize(totals)
        found = {"accuracy": wilson(scores["accuracy"], totals.rows), "loss": around_mean(totals, "loss", _LOSS_BOUND)}
        if "auprc" in scores:
            found["auroc"] = ranking.auroc_interval(scores["auroc"], counts)
            found["auprc"] = ranking.average_precision_interval(scores["auprc"], counts)
        elif "auroc" in scores:
            noisy = _noisy_ranking(totals)
            found["auroc"] = noisy.interval(ranking.smaller_class(noisy.counts.wide))
        return found

    def noise_limits(self, totals: Totals) -> dict[str, float]:
        return {"auroc": _noisy_ranking(totals).noise_limit()} | class_noise_limits(totals, 2)

    def exhibits(self, state: Tensors, totals: Totals | None, min_cell: int) -> list[Curve | Table]:
        if totals is None:
            return []
        counts, noise, risks = totals.sums["scores"], 0.0, ranking.middle_risks(ranking.fine_edges(_BINS))
        cells, cell_noise = counts.reshape(2, 2, -1).sum(2), 0.0
        if _NOISY.made(totals):
            noisy = _NOISY.read(totals)
            counts, noise, risks = noisy.for_curves()
            cells, cell_noise = noisy.wide.reshape(2, 2, -1).sum(2), noisy.noise * math.sqrt(noisy.occupied / 2)
        decisions = diagnostics.Decisions.at_half(counts, noise)
        if "confusion" in totals.sums:
            cells, cell_noise = totals.sums["confusion"].reshape(2, 2), totals.noise["confusion"]
            decisions = diagnostics.Decisions.counted(self.threshold, cells.ravel(), cell_noise)
        squares, squares_noise = float(totals.sums["brier"]) / totals.rows, totals.noise["brier"] / totals.rows
        brier = unit_interval(squares), around_mean(by_patient(totals), "brier", 1.0), squares_noise
        rule = (
            f'"{self._names()[1]}" is predicted where its probability is over {self.threshold}. {self.caveat()}'.strip()
        )
        patients = diagnostics.Patients.of(totals, cells)
        return [
            *diagnostics.curves(counts, risks, noise, self.caveat(), min_cell, patients, "auroc" not in totals.lost),
            diagnostics.measures(counts, noise, decisions, brier, min_cell, patients),
            diagnostics.confusion(cells, self.label, self._names(), cell_noise, rule, min_cell, patients),
        ]

    def chances(self, outputs: Tensor) -> Tensor:
        return (outputs[:, :1].double() * outputs.new_tensor([-1, 1])).sigmoid()

    def logits_for(self, shares: Tensor) -> Tensor:
        return shares.log().diff()

    def effects(self, weights: Tensor, state: Tensors) -> Effects:
        odds = f'the log odds that {self.label} is "{self._names()[1]}"'
        return Effects(weights, "Odds ratio", f"Coefficients are changes in {odds}, in each column's own units.")

    def predictions(self, outputs: Tensor) -> dict[str, list[Any]]:
        return {"prediction": outputs[:, 0].double().sigmoid().tolist()}

    def train_defaults(self, private: bool, columns: int, hidden: Sequence[int]) -> dict[str, Any]:
        return {"lr": 0.15 if private and hidden else 0.2}

    def lacks_classes(self) -> bool:
        return self.column.values is None

    def classes_from(self, found: Sequence[Value]) -> Sequence[Value] | None:
        usual = Vocabulary(NO_YES[0] + NO_YES[1])
        # With any other count there is nothing to choose, and loading names the line at fault.
        return found if len(found) == 2 and any(usual.find(str(value)) is None for value in found) else None

    def _cell(self, outputs: Tensor, targets: Tensor) -> Tensor:
        # The probability that `predictions` gives, so that a row on the threshold falls on the same side there.
        is_positive = outputs[:, 0] > 0 if self.threshold == 0.5 else outputs[:, 0].double().sigmoid() > self.threshold
        return 2 * targets + is_positive

    def _names(self) -> list[str]:
        return [spell(value) for value in self.column.values or (0, 1)]

    def _example(self) -> str:
        return entry(self.label, 'values = ["NEGATIVE", "POSITIVE"]')


def _noisy_ranking(totals: Totals) -> Ranking:
    counts = _NOISY.read(totals)
    return Ranking(counts, lambda each: (each[1], each[0]), math.hypot(*map(counts.relative_noise, (0, 1))))


def _squared_error(outputs: Tensor, targets: Tensor) -> Tensor:
    return (outputs[:, 0].double().sigmoid() - targets) ** 2
