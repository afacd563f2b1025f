"""A label with several classes. The model gives a logit for each, in the order of the job."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fedcore.api import Histogram, InputError, Total, Totals
from fedcore_clients.tables import ColumnReader, Value
from fedcore_clients.tables.limits import MAX_CATEGORIES
from fedcore_clients.tabular.objective import Objective, Sums, entry
from fedcore_clients.tabular.ranking import auroc, bin_of, fine_edges, unit_interval

_ALL_BINS = 8192


class Multiclass(Objective):
    def check(self) -> None:
        values = self.column.values
        if self.column.min is not None or self.column.max is not None or (values and len(values) < 2):
            raise ValueError(f"a multiclass label has two or more values. Write {self._example()}.")

    def width(self) -> int:
        return len(self._classes())

    def targets(self, reader: ColumnReader) -> Tensor:
        self._classes()
        return torch.from_numpy(reader.read({self.label: self.column})[self.label]).nan_to_num(0.0).long()

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(outputs, targets, reduction="none")

    def metrics(self, private: bool) -> Sums:
        classes = self.width()
        sums: Sums = {
            "correct": Histogram(lambda outputs, targets: (outputs.argmax(1) == targets).long(), size=2, share=3.0),
            "loss": Total(self.loss, bound=3.0 + classes.bit_length() if private else None),
        }
        if private:
            return sums
        # Every class has histograms of its own, so many classes get fewer bins each.
        bins = 2 * min(max(_ALL_BINS // classes // 2, 32), 1024)
        edges, order = fine_edges(bins), torch.arange(classes)

        def one_against_the_rest(outputs: Tensor, targets: Tensor) -> Tensor:
            logits = outputs.double().softmax(1).logit()
            return bin_of(logits, targets[:, None] == order, edges) + order * 2 * bins

        return sums | {"scores": Histogram(one_against_the_rest, size=classes * 2 * bins, picks=classes)}

    def summarize(self, totals: Totals) -> dict[str, float]:
        wrong, right = totals.sums["correct"].tolist()
        scores = {"accuracy": unit_interval(0.5 + (right - wrong) / totals.rows / 2)}
        if "scores" in totals.sums:
            areas = [area for area in map(auroc, totals.sums["scores"].chunk(self.width())) if area is not None]
            if areas:
                scores["auroc"] = sum(areas) / len(areas)
        return scores | {"loss": max(float(totals.sums["loss"]) / totals.rows, 0.0)}

    def predictions(self, outputs: Tensor) -> dict[str, list[Any]]:
        classes = [str(value).lower() if isinstance(value, bool) else value for value in self._classes()]
        chances = outputs.double().softmax(1).T.tolist()
        return {"prediction": [classes[index] for index in outputs.argmax(1).tolist()]} | {
            f"probability_{value}": chance for value, chance in zip(classes, chances, strict=True)
        }

    def train_defaults(self, private: bool, columns: int, hidden: Sequence[int]) -> dict[str, Any]:
        return {"lr": 0.3 if private else 0.2}

    def lacks_classes(self) -> bool:
        return self.column.values is None

    def classes_from(self, found: Sequence[Value]) -> Sequence[Value] | None:
        if not 2 <= len(found) <= MAX_CATEGORIES:
            raise InputError(
                f'app.label: a multiclass label has 2 to {MAX_CATEGORIES:,} classes, and "{self.label}" has '
                f'{len(found):,}.\nCheck the label, or set app.objective = "regression" if it is a measurement.'
            )
        return found

    def _classes(self) -> Sequence[Value]:
        if self.column.values is None:
            raise InputError(
                f'app.columns: the classes of "{self.label}" must be agreed beforehand, not read from a client\'s '
                f"data.\nList them under [app.columns]: {self._example()}"
            )
        return self.column.values

    def _example(self) -> str:
        return entry(self.label, 'values = ["FIRST", "SECOND", "THIRD"]')
