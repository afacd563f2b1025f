"""A study's Table 1 without DP: exact figures, overall and by outcome, with small cells suppressed."""

import math
from collections.abc import Iterator, Sequence

from torch import Tensor

from fedcore.api import Table
from fedcore_clients.scores.suppression import HIDDEN, fewest, hidden, is_small
from fedcore_clients.tabular.description import Profile

Row = list[str | float | None]

MISSING, ALL = "(missing)", "All"
_ROWS = "Rows with no outcome are left out, and the rest are all counted, test rows too."
COUNTED = f"{_ROWS} A number outside its declared range counts as the nearer end."
_UNCLAMPED = f"{_ROWS} A number counts as it is, unless it is far outside its declared range or a code such as -999."
_HEADING_ROOM = 36


def exact_tables(
    profiles: Sequence[Profile], min_cell: int, repeats: int, clamp: bool, *, by: str | None = None
) -> list[Table]:
    label = profiles[0]
    sizes = label.counts.sum(1).round().long().tolist()
    if sum(sizes) - repeats < max(min_cell, 1):
        return [withheld(f"There are fewer than {max(min_cell, 1)} patients")]
    grouped = len(sizes) > 1 and not any(is_small(size, min_cell) for size in label.patients.sum(1).tolist())
    groups = [f"{label.name} = {name}" for name in label.bins.names()] if grouped else []
    numbers: list[Row] = []
    counts: dict[bool, list[Row]] = {False: [], True: []}
    for profile in profiles:
        view = _View(profile, grouped and profile is not label, min_cell, repeats)
        blank: Row = [None] * (2 * len(groups) * (profile is label))
        counts[profile.sums is not None] += [row + blank for row in view.count_rows()]
        numbers += view.number_rows(groups)

    note = COUNTED if clamp else _UNCLAMPED
    note += " Percentages are of all of a group's rows, those with a missing value included."
    if min_cell > 1:
        note += (
            f" {HIDDEN} hides a count of 1 to {min_cell - 1} patients, a mean that rests on so few, or a figure that "
            "would give one away."
        )
    if len(sizes) > 1 and not grouped:
        note += " Nothing is shown by outcome, because a class is too small."
    # Long headings would squeeze the figures off a page.
    headings = groups if sum(map(len, groups)) <= _HEADING_ROOM else label.bins.names()
    key = "" if headings is groups else f'The counts after "{ALL}" are for each value of {label.name}.'
    shares = [name for heading in [ALL, *headings] for name in (heading, "%")]
    ranges = "Ranges with no rows are left out" + ", and those with few are joined to a neighbour" * (min_cell > 1)
    split = f", and by {label.name}" if grouped else ""
    tables = [
        Table(title="Rows", columns=["Group", "Rows"], rows=[[ALL, sum(sizes)]], note=note),
        Table(title=f"Numbers{split}", columns=["Column", "Group", "Mean", "SD", "Missing", "%"], rows=numbers),
        Table(title=f"Categories{split}", columns=["Column", "Value", *shares], rows=counts[False], note=key),
        Table(
            title=f"Histograms{split}",
            columns=["Column", "Range", *shares],
            rows=counts[True],
            note=f"{ranges}. {key}".strip(),
        ),
    ]
    return [table for table in tables if table.rows]


def withheld(reason: str) -> Table:
    note = f"{reason}, so nothing is shown."
    return Table(title="Rows", columns=["Group", "Rows"], rows=[[ALL, HIDDEN]], note=note)


def percent(count: float, total: float) -> float | None:
    return round(100 * count / total, 1) if total else None


class _View:
    """What may be shown of one column. In each list, all the rows come first and then each outcome class."""

    def __init__(self, profile: Profile, grouped: bool, min_cell: int, repeats: int) -> None:
        def with_all(parts: Tensor) -> Tensor:
            whole = parts.sum(0, keepdim=True)
            return whole.new_tensor([*whole.tolist(), *parts.tolist() * grouped])

        self._profile, self._min_cell = profile, min_cell
        self._fine = with_all(profile.counts).round().long()
        self._sums = None if profile.sums is None else with_all(profile.sums).tolist()
        classes = profile.patients.round().long().tolist()
        self._patients = [[fewest(each, repeats) for each in zip(*classes, strict=True)], *classes * grouped]
        self._bins, parts = profile.bins.merged(self._fine[0].tolist(), self._patients[0], min_cell, repeats)
        self._counts = [[sum(group[part]) for part in parts] for group in self._fine.tolist()]
        patients = [[fewest(group[part], repeats) for part in parts] for group in self._patients]
        overall = hidden(patients[:1], min_cell, repeats=repeats)
        # The classes add up to the whole, so what is hidden there is hidden here, and always for every class.
        by_class = hidden(patients[1:], min_cell, sorted(overall), repeats)
        self._hidden = [overall, *[by_class] * (len(self._counts) - 1)]

    def count_rows(self) -> Iterator[Row]:
        whole = self._sums is not None and not round(self._sums[0][2])
        for place, name in enumerate([*self._bins.names(whole), MISSING]):
            if self._counts[0][place] or place < len(self._bins.column.values or ()):
                cells = (self._count(group, place) for group in range(len(self._counts)))
                yield [self._profile.name, name, *(cell for pair in cells for cell in pair)]

    def number_rows(self, groups: Sequence[str]) -> Iterator[Row]:
        if self._sums is None:
            return
        telling = [self._tells(group, self._sums[group]) for group in range(len(self._counts))]
        for group, name in enumerate([ALL, *groups][: len(self._counts)]):
            # With the overall mean, the other classes' means would give away the one that is hidden.
            tells = any(telling) if group else telling[0]
            moments: Row = [HIDDEN, HIDDEN] if tells else self._moments(group, self._sums[group])
            yield [self._profile.name, name, *moments, *self._count(group, self._bins.size - 1)]

    def _count(self, group: int, place: int) -> Row:
        counts = self._counts[group]
        return (
            [HIDDEN, HIDDEN] if place in self._hidden[group] else [counts[place], percent(counts[place], sum(counts))]
        )

    def _moments(self, group: int, sums: Sequence[float]) -> Row:
        (total, squares, _), present = sums, sum(self._counts[group][:-1])
        mean = total / present if present else None
        deviation = math.sqrt(max(squares - total**2 / present, 0.0) / (present - 1)) if present > 1 else None
        if self._bins.size - 1 in self._hidden[group]:
            # Given all its digits, a mean shows what it was divided by.
            return [None if value is None else float(f"{value:.3g}") for value in (mean, deviation)]
        return [mean, deviation]

    def _tells(self, group: int, sums: Sequence[float]) -> bool:
        """Whether the mean and deviation rest on too few patients, or are counts in disguise, as for 0s and 1s."""
        (total, squares, fractions), counts = sums, self._fine[group]
        present, least = int(counts[:-1].sum()), self._min_cell
        if is_small(present, least) or any(self._profile.telling[group : group + 1]):
            return True
        if round(fractions) or not present:
            return False
        if self._profile.bins.counts_values(counts):
            # A count that is hidden to protect another would give that one away.
            spoken_for = self._hidden[group] - {self._bins.size - 1}
            if spoken_for or any(is_small(count, least) for count in self._patients[group][:-1]):
                return True
        usual = round(total / present)
        return is_small(round(squares - 2 * usual * total + present * usual**2), least)
