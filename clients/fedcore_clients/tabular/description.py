"""The sums behind Table 1, and each column's figures as read from them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor

from fedcore.api import Histogram, Total, Totals
from fedcore_clients.tables import Column
from fedcore_clients.tabular.bins import Bins
from fedcore_clients.tabular.groups import Groups
from fedcore_clients.tabular.objective import Sums
from fedcore_clients.tabular.quartiles import BLOCK, Grid, grids
from fedcore_clients.tabular.small_cells import Outliers, Spread, joined

_MOST_CLASSES = 6
"""A label with more makes no groups unless it is asked to."""
_QUARTILES = "quartiles"


@dataclass(frozen=True)
class Profile:
    """One column. Each tensor and list has an entry for all the table's rows, and then one for each group."""

    name: str
    bins: Bins
    is_outcome: bool
    """If so, it is never missing."""
    counts: Tensor
    patients: Tensor
    """Like `counts`, with each patient once in a bin. It is a lower bound."""
    noise: float
    """The deviation of the noise in each count that was summed."""
    sums: Tensor | None = None
    """For a number: the sums of its values and squares and, without DP, how many values are not whole."""
    telling: Sequence[bool] = ()
    """For a number without DP: whether its mean rests on few patients."""
    present: Sequence[int] = ()
    """For a number without DP: at least how many patients have a value."""
    grid: Grid | Bins | None = None
    """For a number's quartiles. The sums of release 0.1.0 have none."""
    fine: Tensor | None = None
    """The counts on that grid."""
    fine_patients: Tensor | None = None
    """Without DP: the fewest and the most patients in each block of it."""


class Description:
    """The label comes first among the columns, and then the other outcomes and the features.

    The key is the column that makes the groups. If it is a feature, rows that lack it are one group more.
    """

    def __init__(
        self,
        outcomes: Mapping[str, Column],
        features: Mapping[str, Column],
        private: bool,
        clamp: bool,
        by: str | None = None,
    ) -> None:
        columns = {**outcomes, **features}
        self._names, self._outcomes, self._private, self._clamp = list(columns), len(outcomes), private, clamp
        self._bins = [Bins.of(column, private, clamp) for column in columns.values()]
        self._numbers = [index for index, column in enumerate(columns.values()) if column.values is None]
        self._key = self._names.index(by) if by else 0
        self._others = [index for index in range(len(columns)) if index != self._key]
        self._may_lack = self._key >= len(outcomes)
        classes = len(self._bins[self._key].column.values or ())
        # Under DP, the figures of all the rows would carry the noise of every group.
        self._is_grouped = bool(by and classes) or (1 < classes <= _MOST_CLASSES and not private)
        self._groups = classes + self._may_lack if self._is_grouped else 1
        numbers = [column for column in columns.values() if column.values is None]
        self._grids: Sequence[Grid | Bins] = (
            [Bins.around_round_numbers(column) for column in numbers]
            if private
            else grids(numbers, clamp, self._groups)
        )
        self._subsets = 1 + self._groups + self._may_lack
        self._spread = Spread("numbers", self._subsets * len(numbers), self._numbers_by_subset)
        self._outliers = Outliers("numbers", numbers * self._subsets, self._numbers_by_subset)

    def sums(self) -> Sums:
        key, count = self._bins[self._key], len(self._numbers)
        # The key has a sum to itself, since under DP its total is also the count of rows.
        counts = {
            "label": Histogram(
                lambda *batch: key.place(_cells(*batch)[:, self._key]), size=key.size - 1 + self._may_lack, share=2.0
            ),
            "columns": self._histogram(self._others, [self._bins[index] for index in self._others], share=1.0),
        }
        sums: Sums = {**counts}
        if not self._private:
            sums |= {f"{name}.patients": replace(each, distinct=True) for name, each in counts.items()}
        if not count:
            return sums
        sums[_QUARTILES] = fine = self._histogram(self._numbers, self._grids, share=0.5)
        size = self._groups * count
        if not self._private:
            sums[f"{_QUARTILES}.patients"] = replace(
                fine, of=lambda *batch: fine.of(*batch) // BLOCK, size=fine.size // BLOCK, distinct=True
            )
            sums |= {} if self._clamp else self._outliers.sums()
            return sums | {"powers": Total(self._powers, size=3 * size), **self._spread.sums()}
        # A row is in one group, so groups raise no bound. Centring the squares on their range halves theirs.
        return sums | {
            "values": Total(
                lambda *batch: self._in_group(self._scaled(*batch), *batch),
                size=size,
                bound=math.sqrt(count),
                share=count,
            ),
            "squares": Total(
                lambda *batch: self._in_group(self._scaled(*batch) ** 2 - 0.5, *batch),
                size=size,
                bound=math.sqrt(count) / 2,
                share=count,
            ),
        }

    def groups(self, totals: Totals, min_cell: int) -> Groups:
        rows = totals.sums["label"] if self._private else totals.sums["label"].round()
        if not self._is_grouped:
            return Groups.whole([float(rows.sum())])
        patients = totals.sums.get("label.patients", rows).round().tolist()
        names = self._bins[self._key].names()
        return Groups.of(self._names[self._key], names, rows.tolist(), patients, 0 if self._private else min_cell)

    def profiles(self, totals: Totals, groups: Groups, min_cell: int) -> list[Profile]:
        def added(parts: Tensor) -> Tensor:
            return torch.stack([parts[list(members)].sum(0) for members in groups.members])

        def fewest(parts: Tensor) -> Tensor:
            most = torch.stack([parts[list(members)].amax(0) for members in groups.members])
            return most.maximum(added(parts) - totals.repeats)

        sums, names = totals.sums, ("label", "columns")
        counts = self._by_column(*(sums[name] for name in names))
        patients = self._by_column(*(sums.get(f"{name}.patients", sums[name]) for name in names))
        found = [
            Profile(
                name,
                self._bins[index],
                index < self._outcomes,
                added(counts[index]),
                fewest(patients[index]),
                totals.noise["label" if index == self._key else "columns"],
            )
            for index, name in enumerate(self._names)
        ]
        if not self._numbers:
            return found
        powers = torch.stack([sums["values"], sums["squares"]], 1) if self._private else sums["powers"]
        powers = added(powers.reshape(self._groups, len(self._numbers), -1))
        telling, present = self._few(totals, groups, min_cell)
        fine = self._on_grids(sums.get(_QUARTILES), 1)
        blocks = self._on_grids(sums.get(f"{_QUARTILES}.patients"), BLOCK)
        for place, index in enumerate(self._numbers):
            found[index] = replace(
                found[index],
                sums=powers[:, place],
                telling=telling[:, place].tolist(),
                present=present[:, place].long().tolist(),
                grid=self._grids[place] if fine else None,
                fine=added(fine[place]) if fine else None,
                fine_patients=torch.stack([fewest(blocks[place]), added(blocks[place])], 1) if blocks else None,
            )
        return found

    def _histogram(self, columns: Sequence[int], bins: Sequence[Grid | Bins], share: float) -> Histogram:
        """By group, column and bin. `share` is each column's."""
        *starts, width = accumulate((each.size for each in bins), initial=0)

        def places(inputs: Tensor, targets: Tensor) -> Tensor:
            cells = _cells(inputs, targets)
            found = torch.stack([each.place(cells[:, index]) for index, each in zip(columns, bins, strict=True)], 1)
            return found + torch.tensor(starts) + width * self._group(inputs, targets)[:, None]

        return Histogram(places, size=self._groups * width, picks=len(columns), share=share * len(columns))

    def _by_column(self, key: Tensor, others: Tensor) -> list[Tensor]:
        key = key if self._may_lack else torch.cat([key, torch.zeros(1)])
        parts = list(others.reshape(self._groups, -1).split([self._bins[index].size for index in self._others], 1))
        parts.insert(self._key, key.diag()[: self._groups] if self._is_grouped else key[None])
        return parts

    def _on_grids(self, counts: Tensor | None, block: int) -> Sequence[Tensor]:
        sizes = [grid.size // block for grid in self._grids]
        return () if counts is None else counts.reshape(self._groups, -1).split(sizes, 1)

    def _few(self, totals: Totals, groups: Groups, min_cell: int) -> tuple[Tensor, Tensor]:
        """By group and number: whether the mean rests on few patients, and at least how many have a value."""
        if not self._spread.is_counted(totals):
            nothing = torch.zeros(len(groups.members), len(self._numbers))
            return nothing.bool(), nothing
        subsets = [0 if groups.left_out is None else -1, *(1 + members[0] for members in groups.members[1:])]

        def by_group(figures: Tensor) -> Tensor:
            return figures.reshape(self._subsets, -1)[subsets]

        def few(totals: Totals) -> Tensor:
            return by_group(self._spread.rests_on_few(totals, min_cell) | self._outliers.dominate(totals, min_cell))

        # Adding two groups may count a patient twice, so the first must pass alone too.
        both = totals
        for first, second in (members for members in groups.members[1:] if len(members) > 1):
            both = joined(totals, "numbers", self._subsets, 1 + first, 1 + second)
        return few(totals) | few(both), by_group(self._spread.presence(totals)[:, 0])

    def _numbers_by_subset(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """The numbers of all rows, of each group, and perhaps of those with a key. Other rows have none there."""
        values, group = _cells(inputs, targets)[:, self._numbers], self._group(inputs, targets)[:, None]
        subsets = [group == each for each in range(self._groups)] + [group < self._groups - 1] * self._may_lack
        return torch.cat([values, *(values.where(subset, torch.nan) for subset in subsets)], 1)

    def _group(self, inputs: Tensor, targets: Tensor) -> Tensor:
        return self._bins[self._key].place(_cells(inputs, targets)[:, self._key]).clamp(max=self._groups - 1)

    def _in_group(self, values: Tensor, inputs: Tensor, targets: Tensor) -> Tensor:
        """Each row's values in its group's place, with zeros for what is missing and in the other places."""
        chosen = self._group(inputs, targets)[:, None] == torch.arange(self._groups)
        return (chosen[:, :, None] * values.nan_to_num(0.0)[:, None]).flatten(1)

    def _powers(self, inputs: Tensor, targets: Tensor) -> Tensor:
        values = _cells(inputs, targets)[:, self._numbers].double().nan_to_num(0.0)
        powers = torch.stack([values, values**2, (values != values.round()).double()], 2).flatten(1)
        return self._in_group(powers, inputs, targets)

    def _scaled(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """The numbers, with each declared range as −1 to 1."""
        ranges = [self._bins[index].column.range for index in self._numbers]
        low, high = torch.tensor(ranges, dtype=torch.float64).unbind(1)
        return ((2 * _cells(inputs, targets)[:, self._numbers].double() - low - high) / (high - low)).clamp(-1, 1)


def _cells(inputs: Tensor, targets: Tensor) -> Tensor:
    return torch.cat([targets.reshape(len(targets), -1).to(inputs.dtype), inputs], 1)
