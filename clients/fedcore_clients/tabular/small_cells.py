"""Exact counts of patients, by which the server knows what rests on too few of them to be learnt or shown."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fedcore.api import Histogram, InputError, Total, Totals
from fedcore_clients.tables import Column
from fedcore_clients.tables.columns import ends

Select = Callable[[Tensor, Tensor], Tensor]
"""Takes some columns from a batch's inputs and targets."""

OUTCOMES = "outcomes.patients"

_MODULI = (17, 19, 23)
"""Values are told apart by their bits' remainders, which say nothing of their size. One pair in 7,429 looks alike."""
_DOMINANT = 0.9
"""With this share of a column's variance, one value is about the deviation times the root of the count."""
_POWERS = 6
"""A count, a sum and a sum of squares, of all the values and of those inside the range."""


def outcomes(classes: int) -> dict[str, Histogram]:
    """How many patients have each class. A target's first number is its class."""

    def classes_of(_: Tensor, targets: Tensor) -> Tensor:
        return targets.reshape(len(targets), -1)[:, 0].long()

    return {OUTCOMES: Histogram(classes_of, size=classes, distinct=True)}


def presence(select: Select, columns: int) -> Histogram:
    """For each column, how many patients have a value and how many lack one."""

    def bins(inputs: Tensor, targets: Tensor) -> Tensor:
        return 2 * torch.arange(columns) + select(inputs, targets).isnan()

    return Histogram(bins, size=2 * columns, picks=columns, distinct=True)


def missing_flags(shares: Tensor, patients: Tensor, min_cell: int) -> Tensor:
    """The shares, with 0 where few patients have a value or few lack one. `patients` has those two for each column."""
    return torch.where(patients.amin(1) >= min_cell, shares, 0.0)


def too_few(least: int, have: str, cure: str = "Add more patients") -> InputError:
    return InputError(
        f"stats.min_cell: fewer than {least} of the patients in training {have}, so the model would describe them.\n"
        f"{cure}. If the model and its report will not be shared, set stats.min_cell = 0."
    )


def joined(totals: Totals, name: str, parts: int, first: int, second: int) -> Totals:
    """The sums of a `Spread` and `Outliers` whose columns are in equal parts, with the second added to the first."""
    sums = dict(totals.sums)
    for each in (each for each in sums if each.startswith(f"{name}.")):
        by_part = sums[each].reshape(1 if each.endswith(".patients") else _POWERS, parts, -1).clone()
        by_part[:, first] += by_part[:, second]
        sums[each] = by_part.ravel()
    return replace(totals, sums=sums)


class Spread:
    """Counts the patients who stand apart in number columns.

    If all but a few have one value, as with a rare dose among zeros, the mean and deviation give those few away.
    """

    def __init__(self, name: str, columns: int, select: Select) -> None:
        self._presence, self._remainders = f"{name}.presence.patients", f"{name}.remainders.patients"
        self._columns, self._select = columns, select

    def sums(self) -> dict[str, Histogram]:
        moduli, width = torch.tensor(_MODULI), sum(_MODULI) + len(_MODULI)
        # After each modulus's remainders comes a bin for missing cells.
        starts = width * torch.arange(self._columns)[:, None] + (moduli + 1).cumsum(0) - (moduli + 1)

        def remainders(inputs: Tensor, targets: Tensor) -> Tensor:
            cells = (self._select(inputs, targets).float() + 0.0)[:, :, None]
            return (starts + torch.where(cells.isnan(), moduli, cells.view(torch.int32) % moduli)).flatten(1)

        size, picks = width * self._columns, len(_MODULI) * self._columns
        return {
            self._presence: presence(self._select, self._columns),
            self._remainders: Histogram(remainders, size=size, picks=picks, distinct=True),
        }

    def is_counted(self, totals: Totals) -> bool:
        return self._presence in totals.sums

    def presence(self, totals: Totals) -> Tensor:
        return totals.sums[self._presence].reshape(-1, 2)

    def rests_on_few(self, totals: Totals, min_cell: int) -> Tensor:
        """For each column: whether few patients have a value, or most have the same one and few another."""
        present = self.presence(totals)[:, 0]
        parts = totals.sums[self._remainders].reshape(self._columns, -1).split([each + 1 for each in _MODULI], 1)
        most, next_most = torch.stack([part[:, :-1].topk(2).values for part in parts]).unbind(2)
        # Values that share a remainder hide one another, so this is a lower bound.
        apart = next_most.maximum(present - most).amax(0)
        return (present > 0) & (present < min_cell) | (apart > 0) & (apart < min_cell) & (2 * apart <= present)


class Outliers:
    """Finds the number columns whose deviation is all but set by a few patients outside the declared range."""

    def __init__(self, name: str, columns: Sequence[Column], select: Select) -> None:
        self._patients, self._powers, self._select = f"{name}.outside.patients", f"{name}.outside", select
        self._low, self._high = torch.tensor([ends(column) for column in columns]).reshape(-1, 2).unbind(1)

    def sums(self) -> dict[str, Total | Histogram]:
        def outside(values: Tensor) -> Tensor:
            return (values < self._low) | (values > self._high)

        def bins(inputs: Tensor, targets: Tensor) -> Tensor:
            return 2 * torch.arange(len(self._low)) + outside(self._select(inputs, targets))

        def powers(inputs: Tensor, targets: Tensor) -> Tensor:
            values = self._select(inputs, targets)
            both = torch.cat([values, values.masked_fill(outside(values), torch.nan)], 1).double()
            return torch.cat([(~both.isnan()).double(), both.nan_to_num(0.0), both.nan_to_num(0.0) ** 2], 1)

        count = len(self._low)
        return {
            self._patients: Histogram(bins, size=2 * count, picks=count, distinct=True),
            self._powers: Total(powers, size=_POWERS * count),
        }

    def dominate(self, totals: Totals, min_cell: int) -> Tensor:
        if self._patients not in totals.sums:
            return torch.zeros(len(self._low), dtype=torch.bool)
        patients = totals.sums[self._patients][1::2]
        counts, sums, squares = totals.sums[self._powers].reshape(3, 2, -1)
        whole, inside = squares - sums**2 / counts.clamp(min=1)
        few: Tensor = (patients > 0) & (patients < min_cell) & (inside < (1 - _DOMINANT) * whole)
        return few
