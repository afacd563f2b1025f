"""A label with two classes. The model's one output is the logit of the second."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fedcore.api import Curve, Histogram, Table, Tensors, Totals
from fedcore_clients.scores import diagnostics, ranking
from fedcore_clients.scores.classes import mean_loss
from fedcore_clients.scores.uncertainty import (
    Interval,
    around_mean,
    lost_in_noise,
    mean_sums,
    unit_interval,
    widened,
    wilson,
)
from fedcore_clients.tables import Column, ColumnReader, Value, Vocabulary, spell
from fedcore_clients.tables.spelling import NO_YES
from fedcore_clients.tabular.classifier import Classifier
from fedcore_clients.tabular.coefficients import Effects
from fedcore_clients.tabular.objective import Sums, entry

_BINS = 2048
# Every bin carries noise under DP, so there are few. The outer ones keep a rare outcome from filling a single bin.
_PRIVATE_EDGES = (-3.5, -2.2, -1.3, -0.6, 0.0, 0.6, 1.3, 2.2, 3.5)
_LOSS_BOUND = 4.0


class Binary(Classifier):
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
        edges = _edges(private)
        return {
            "scores": Histogram(
                lambda outputs, targets: ranking.bin_of(outputs[:, 0], targets, edges),
                size=2 * (len(edges) + 1),
                share=6.0,
            ),
            **mean_sums("loss", self.loss, _LOSS_BOUND if private else None),
            **mean_sums("brier", _squared_error, 1.0 if private else None, share=0.5),
            **({} if private else {"confusion.patients": Histogram(_cell, size=4, distinct=True)}),
        }

    def summarize(self, totals: Totals) -> dict[str, float]:
        counts = totals.sums["scores"]
        true_negatives, false_positives, false_negatives, true_positives = counts.reshape(4, -1).sum(1).tolist()
        lead = true_negatives + true_positives - false_positives - false_negatives
        scores = {}
        if (area := ranking.auroc(counts)) is not None:
            scores["auroc"] = area
            if not totals.noise["scores"]:
                scores["auprc"] = unit_interval(float(ranking.average_precision(counts)))
        return scores | {
            "accuracy": unit_interval(0.5 + lead / totals.rows / 2),
            "loss": mean_loss(totals),
        }

    def intervals(self, totals: Totals) -> dict[str, Interval]:
        counts, scores = totals.sums["scores"], self.summarize(totals)
        found = {"accuracy": wilson(scores["accuracy"], totals.rows), "loss": around_mean(totals, "loss", _LOSS_BOUND)}
        if "auroc" in scores:
            lost = any(lost_in_noise(each, totals.noise["scores"]) for each in counts.chunk(2))
            found["auroc"] = (0.0, 1.0) if lost else ranking.auroc_interval(scores["auroc"], ranking.plausible(counts))
        if "auprc" in scores:
            found["auprc"] = ranking.average_precision_interval(scores["auprc"], counts)
        return found

    def exhibits(self, state: Tensors, totals: Totals | None, min_cell: int) -> list[Curve | Table]:
        if totals is None:
            return []
        counts, noise = totals.sums["scores"], totals.noise["scores"]
        brier = unit_interval(float(totals.sums["brier"]) / totals.rows)
        interval = widened(brier, around_mean(totals, "brier", 1.0), totals.noise["brier"] / totals.rows)
        rule = f'"{self._names()[1]}" is predicted where its probability is over 0.5. {self.caveat()}'.strip()
        cells, cell_noise = counts.reshape(2, 2, -1).sum(2), noise * math.sqrt(len(counts) / 4)
        patients = diagnostics.Patients.of(totals, cells)
        return [
            *diagnostics.curves(counts, _edges(noise > 0), noise, self.caveat(), min_cell, patients),
            diagnostics.measures(counts, noise, (brier, interval), min_cell, patients),
            diagnostics.confusion(cells, self.label, self._names(), cell_noise, rule, min_cell, patients),
        ]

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

    def _names(self) -> list[str]:
        return [spell(value) for value in self.column.values or (0, 1)]

    def _example(self) -> str:
        return entry(self.label, 'values = ["NEGATIVE", "POSITIVE"]')


def _edges(private: bool) -> Tensor:
    return torch.tensor(_PRIVATE_EDGES, dtype=torch.float64) if private else ranking.fine_edges(_BINS)


def _cell(outputs: Tensor, targets: Tensor) -> Tensor:
    return 2 * targets + (outputs[:, 0] > 0)


def _squared_error(outputs: Tensor, targets: Tensor) -> Tensor:
    return (outputs[:, 0].double().sigmoid() - targets) ** 2
