"""The sums behind Table 1, and each column's figures as read from them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor

from fedcore.api import Histogram, Total, Totals
from fedcore_clients.tables import Column
from fedcore_clients.tabular.bins import Bins
from fedcore_clients.tabular.objective import Sums
from fedcore_clients.tabular.small_cells import Outliers, Spread

_MOST_GROUPS = 6


@dataclass(frozen=True)
class Profile:
    """One column. Each tensor has a row for each outcome class, or just one if the rows are not grouped."""

    name: str
    bins: Bins
    counts: Tensor
    noise: float
    """The deviation of the noise in each count."""
    sums: Tensor | None
    """For a number: the sums of its values and squares and, without DP, how many values are not whole."""
    patients: Tensor
    """Like `counts`, with each patient once in a bin."""
    telling: list[bool]
    """For a number without DP: whether its mean rests on few patients, over all the rows and then in each class."""


class Description:
    """The label comes first among the columns, and then the other outcomes and the features."""

    def __init__(
        self,
        outcomes: Mapping[str, Column],
        features: Mapping[str, Column],
        private: bool,
        clamp: bool,
        by: str | None = None,
    ) -> None:
        columns = {**outcomes, **features}
        self._names, self._private, self._clamp = list(columns), private, clamp
        self._bins = [Bins.of(column, private, clamp) for column in columns.values()]
        self._numbers = [index for index, column in enumerate(columns.values()) if column.values is None]
        classes = len(self._bins[0].column.values or ())
        self._groups = classes if 1 < classes <= _MOST_GROUPS and not private else 1
        self._spread = Spread("numbers", (1 + self._groups) * len(self._numbers), self._numbers_by_group)
        numbers = [column for column in columns.values() if column.values is None]
        self._outliers = Outliers("numbers", numbers * (1 + self._groups), self._numbers_by_group)

    def sums(self) -> Sums:
        label, *others = self._bins
        *starts, width = accumulate((bins.size for bins in others), initial=0)

        def places(inputs: Tensor, targets: Tensor) -> Tensor:
            cells = _cells(inputs, targets)[:, 1:].unbind(1)
            found = torch.stack([bins.place(column) for bins, column in zip(others, cells, strict=True)], 1)
            return found + torch.tensor(starts) + width * self._group(targets)[:, None]

        # The label is never missing. It has a sum to itself, since under DP its total is also the count of rows.
        counts = {
            "label": Histogram(lambda *batch: label.place(_cells(*batch)[:, 0]), size=label.size - 1, share=2.0),
            "columns": Histogram(places, size=self._groups * width, picks=len(others), share=len(others)),
        }
        sums: Sums = {**counts}
        if not self._private:
            sums |= {f"{name}.patients": replace(each, distinct=True) for name, each in counts.items()}
        if not (count := len(self._numbers)):
            return sums
        if not self._private:
            sums |= {} if self._clamp else self._outliers.sums()
            return sums | {"powers": Total(self._powers, size=self._groups * count * 3), **self._spread.sums()}
        # Centring the squares on their range halves the noise that they need.
        return sums | {
            "values": Total(
                lambda *batch: self._scaled(*batch).nan_to_num(0.0), size=count, bound=math.sqrt(count), share=count
            ),
            "squares": Total(
                lambda *batch: (self._scaled(*batch) ** 2 - 0.5).nan_to_num(0.0),
                size=count,
                bound=math.sqrt(count) / 2,
                share=count,
            ),
        }

    def profiles(self, totals: Totals, min_cell: int) -> list[Profile]:
        names = "label", "columns"
        counts = self._by_column(*(totals.sums[name] for name in names))
        patients = self._by_column(*(totals.sums.get(f"{name}.patients", totals.sums[name]) for name in names))
        sums, telling = {}, {}
        if self._spread.is_counted(totals):
            few = self._spread.rests_on_few(totals, min_cell) | self._outliers.dominate(totals, min_cell)
            telling = dict(zip(self._numbers, few.reshape(1 + self._groups, -1).T.tolist(), strict=True))
        if self._numbers and self._private:
            pairs = torch.stack([totals.sums["values"], totals.sums["squares"]], 1)
            sums = dict(zip(self._numbers, pairs[:, None], strict=True))
        elif self._numbers:
            sums = dict(zip(self._numbers, totals.sums["powers"].reshape(self._groups, -1, 3).unbind(1), strict=True))
        return [
            Profile(
                name,
                self._bins[index],
                counts[index],
                totals.noise["columns" if index else "label"],
                sums.get(index),
                patients[index],
                telling.get(index, []),
            )
            for index, name in enumerate(self._names)
        ]

    def _by_column(self, label: Tensor, others: Tensor) -> list[Tensor]:
        label = torch.cat([label, torch.zeros(1)])
        parts = others.reshape(self._groups, -1).split([bins.size for bins in self._bins[1:]], 1)
        return [label.diag()[:-1] if self._groups > 1 else label[None], *parts]

    def _numbers_by_group(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """The numbers, and then the same for each class, in which the other classes' rows have none."""
        values = _cells(inputs, targets)[:, self._numbers]
        own = [values.where(self._group(targets)[:, None] == group, torch.nan) for group in range(self._groups)]
        return torch.cat([values, *own], 1)

    def _group(self, targets: Tensor) -> Tensor:
        return targets.reshape(len(targets), -1)[:, 0].long().clamp(0, self._groups - 1)

    def _powers(self, inputs: Tensor, targets: Tensor) -> Tensor:
        values = _cells(inputs, targets)[:, self._numbers].double().nan_to_num(0.0)
        powers = torch.stack([values, values**2, (values != values.round()).double()], 2).flatten(1)
        chosen = self._group(targets)[:, None] == torch.arange(self._groups)
        return (chosen[:, :, None] * powers[:, None]).flatten(1)

    def _scaled(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """The numbers, with each declared range as −1 to 1."""
        ranges = [self._bins[index].column.range for index in self._numbers]
        low, high = torch.tensor(ranges, dtype=torch.float64).unbind(1)
        return ((2 * _cells(inputs, targets)[:, self._numbers].double() - low - high) / (high - low)).clamp(-1, 1)


def _cells(inputs: Tensor, targets: Tensor) -> Tensor:
    return torch.cat([targets.reshape(len(targets), -1).to(inputs.dtype), inputs], 1)
