"""A label with two classes. The model's one output is the logit of the second."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fedcore.api import Histogram, Total, Totals
from fedcore_clients.tables import ColumnReader, Value, Vocabulary
from fedcore_clients.tabular.objective import Objective, Sums, entry
from fedcore_clients.tabular.ranking import auroc, bin_of, fine_edges, unit_interval

_USUAL = (("0", "no", "n", "false"), ("1", "yes", "y", "true"))
_BINS = 2048
# Every bin carries noise under DP, so there are few. The outer ones keep a rare outcome from filling a single bin.
_PRIVATE_EDGES = (-3.5, -2.2, -1.3, -0.6, 0.0, 0.6, 1.3, 2.2, 3.5)
_LOSS_BOUND = 4.0


class Binary(Objective):
    def check(self) -> None:
        values = self.column.values
        if self.column.min is not None or self.column.max is not None or (values and len(values) != 2):
            raise ValueError(
                f"a binary label has two values, the positive one last. Write {self._example()}, or set "
                f'app.objective to "{"multiclass" if values else "regression"}".'
            )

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
            classes = reader.choices(self.label, _USUAL, self.column.missing, cure)
        return torch.from_numpy(classes).nan_to_num(0.0).long()

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(outputs[:, 0], targets.to(outputs.dtype), reduction="none")

    def metrics(self, private: bool) -> Sums:
        edges = torch.tensor(_PRIVATE_EDGES, dtype=torch.float64) if private else fine_edges(_BINS)
        return {
            "scores": Histogram(
                lambda outputs, targets: bin_of(outputs[:, 0], targets, edges), size=2 * (len(edges) + 1), share=4.0
            ),
            "loss": Total(self.loss, bound=_LOSS_BOUND if private else None),
        }

    def summarize(self, totals: Totals) -> dict[str, float]:
        counts = totals.sums["scores"]
        true_negatives, false_positives, false_negatives, true_positives = counts.reshape(4, -1).sum(1).tolist()
        lead = true_negatives + true_positives - false_positives - false_negatives
        area = auroc(counts)
        return ({} if area is None else {"auroc": area}) | {
            "accuracy": unit_interval(0.5 + lead / totals.rows / 2),
            "loss": max(float(totals.sums["loss"]) / totals.rows, 0.0),
        }

    def predictions(self, outputs: Tensor) -> dict[str, list[Any]]:
        return {"prediction": outputs[:, 0].double().sigmoid().tolist()}

    def train_defaults(self, private: bool, columns: int, hidden: Sequence[int]) -> dict[str, Any]:
        return {"lr": 0.15 if private and hidden else 0.2}

    def lacks_classes(self) -> bool:
        return self.column.values is None

    def classes_from(self, found: Sequence[Value]) -> Sequence[Value] | None:
        usual = Vocabulary(_USUAL[0] + _USUAL[1])
        # With any other count there is nothing to choose, and loading names the line at fault.
        return found if len(found) == 2 and any(usual.find(str(value)) is None for value in found) else None

    def _example(self) -> str:
        return entry(self.label, 'values = ["NEGATIVE", "POSITIVE"]')
