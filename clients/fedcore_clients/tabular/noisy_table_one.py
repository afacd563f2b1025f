"""A study's Table 1 under DP: each figure with the noise that it carries, and none that is lost in it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fedcore.api import Table, Totals
from fedcore_clients.scores.suppression import HIDDEN
from fedcore_clients.tabular import differences
from fedcore_clients.tabular.bins import Bins
from fedcore_clients.tabular.description import Profile
from fedcore_clients.tabular.figures import (
    MEAN,
    MEDIAN,
    MISSING,
    ROWS,
    Row,
    counted,
    journal_table,
    percent,
    place_of,
    withheld,
    written,
)
from fedcore_clients.tabular.groups import ALL, Groups
from fedcore_clients.tabular.quartiles import QUARTERS

_CLEAR = 2.0
"""A deviation or a span of quartiles is shown only if it is this many times its noise."""
_CLEAR_COUNT = 3.0
"""A table has many counts that are truly 0, and none should seem to hold patients."""
_MOST_NOISE = 0.125
"""In a share, or in a mean or a rank as a share of its range."""
_MOST_IN_DIFFERENCE = 0.1
"""A standardised difference of this size is the usual sign of imbalance."""


class _Moments(NamedTuple):
    mean: float
    deviation: float
    mean_noise: float
    deviation_noise: float

    @property
    def has_deviation(self) -> bool:
        return self.deviation >= _CLEAR * self.deviation_noise


@dataclass(frozen=True)
class _Group:
    """One column of the table."""

    place: int
    rows: float
    rows_noise: float
    scale: float
    """How many times the noise of one sum its figures carry."""
    totals: Totals
    min_cell: int

    @property
    def is_clear(self) -> bool:
        return self.rows >= max(self.min_cell, 1, self.totals.noise["columns"] * self.scale / _MOST_NOISE)

    def count(self, profile: Profile, place: int) -> int | None:
        """Noisy counts do not add up to a total, so a small one needs no others hidden with it."""
        count = min(round(float(profile.counts[self.place, place])), round(self.rows))
        return count if self.is_clear and _is_clear(count, profile.noise * self.scale, self.min_cell) else None

    def share_noise(self, noise: float, share: float) -> float:
        return math.hypot(noise * self.scale, share * self.rows_noise) / self.rows

    def counted(self, profile: Profile, place: int) -> str:
        if (count := self.count(profile, place)) is None:
            return HIDDEN
        return counted(count, round(self.rows), decimals=int(self.share_noise(profile.noise, 0.5) < 0.005))

    def present(self, profile: Profile) -> tuple[float, float]:
        if profile.is_outcome:
            return self.rows, self.rows_noise
        missing = float(profile.counts[self.place, -1])
        return self.rows - missing, math.hypot(self.rows_noise, profile.noise * self.scale)

    def moments(self, profile: Profile) -> _Moments | None:
        assert profile.sums is not None and profile.bins.column.range
        present, present_noise = self.present(profile)
        if not (self.is_clear and _is_clear(present, present_noise, self.min_cell)):
            return None
        # These are on a scale where the declared range is −1 to 1, and the squares are less a half.
        mean, square = (profile.sums[self.place] / present).tolist()
        mean = min(max(mean, -1.0), 1.0)
        variance = min(max(square + 0.5 - mean**2, 0.0), 1 - mean**2)
        in_values, in_squares = (self.scale * self.totals.noise[name] for name in ("values", "squares"))
        mean_noise = math.hypot(in_values, mean * present_noise) / present
        variance_noise = math.hypot(in_squares, 2 * mean * in_values, (square - 2 * mean**2) * present_noise) / present
        # Near 0 the root is too steep for its slope to say how far noise moves it.
        ends = math.sqrt(max(variance - variance_noise, 0.0)), math.sqrt(variance + variance_noise)
        deviation_noise = max(math.sqrt(variance) - ends[0], ends[1] - math.sqrt(variance))
        low, high = profile.bins.column.range
        half = (high - low) / 2
        found = _Moments(low + half * (1 + mean), half * math.sqrt(variance), half * mean_noise, half * deviation_noise)
        return found if mean_noise / 2 < _MOST_NOISE else None

    def median(self, profile: Profile) -> str:
        """Each bin's rows are taken to be spread evenly, so ± is at least half of a bin."""
        assert isinstance(profile.grid, Bins) and profile.fine is not None
        counts, edges = profile.fine[self.place, :-1].numpy(), np.array(profile.grid.edges)
        noise, total = self.scale * self.totals.noise["quartiles"], counts.sum()
        if not self.is_clear or total < max(self.min_cell, noise * math.sqrt(len(counts)) / 2 / _MOST_NOISE):
            return HIDDEN
        # Raising each bin to 0 would invent rows in every empty one, so the running total is made to rise instead.
        running = np.append(0.0, counts.cumsum() / total)
        rising = (np.maximum.accumulate(running) + np.minimum.accumulate(running[::-1])[::-1]) / 2
        found, error = np.interp(QUARTERS, rising, edges), 0.0
        for share, value in zip(QUARTERS, found, strict=True):
            below = int(np.searchsorted(edges, value))
            slip = noise * math.sqrt(below * (1 - share) ** 2 + (len(counts) - below) * share**2) / total
            error = max(error, *abs(np.interp([share - slip, share + slip], rising, edges) - value))
        error = math.hypot(error, np.diff(edges).max() / 2)
        if found[2] - found[0] < _CLEAR * error:
            return HIDDEN
        low, middle, high = (written(float(value), place_of(error)) for value in found)
        step = 10.0 ** place_of(error)
        return f"≈{middle}±{written(math.ceil(error / step) * step, place_of(error))} ({low} to {high})"

    def shares(self, profile: Profile) -> tuple[list[float], float] | None:
        """Among the values that are not missing, and the noise in each."""
        counts, noise = profile.counts[self.place, :-1].clamp(min=0), profile.noise * self.scale
        if not _is_clear(total := float(counts.sum()), noise * math.sqrt(len(counts)), self.min_cell):
            return None
        return (counts / total).tolist(), noise / total


def noisy_tables(groups: Groups, profiles: Sequence[Profile], totals: Totals, min_cell: int) -> list[Table]:
    noise = totals.noise["label"]
    bins = [len(members) for members in groups.members] if groups.by else [len(totals.sums["label"])]
    columns = [
        _Group(place, size, noise * math.sqrt(count), math.sqrt(len(members)), totals, min_cell)
        for place, (size, count, members) in enumerate(zip(groups.sizes, bins, groups.members, strict=True))
    ]
    if not (whole := columns[0]).is_clear:
        return [
            withheld(f"The rows are too few for the DP noise, which is about ±{whole.rows_noise:.0f} in their count")
        ]
    rows = list(_sizes(groups, columns, totals))
    ranges: list[Row] = []
    for profile in profiles:
        if profile.name == groups.by:
            continue
        rows += _category(profile, columns) if profile.sums is None else _number(profile, columns)
        if not profile.is_outcome and any(each.count(profile, -1) for each in columns):
            rows.append([profile.name, MISSING, *(each.counted(profile, -1) for each in columns)])
        ranges += _histogram(profile, whole) if profile.sums is not None else []
    notes = [
        "Where the unit of privacy is a patient or a client, it counts once, as the mean of its rows.",
        "Every figure has DP noise, so counts do not add up; ± is about one standard deviation of it.",
        "Quartiles are approximate: they come from wide bins, and the ± covers that, for all three."
        * ("quartiles" in totals.sums),
        f"{HIDDEN} hides a figure that is lost in the noise{f', or a count under {min_cell}' * (min_cell > 1)}.",
        "Missing counts are left out if all are hidden.",
        "A group too small for the noise is hidden whole, and left out of the SMD."
        * (not all(each.is_clear for each in columns)),
    ]
    histograms = Table(title="Histograms", columns=["Column", "Range", ALL, "±", "%", "± %"], rows=ranges)
    return [journal_table(groups, rows, notes, clamp=True), *[histograms] * bool(ranges)]


def _is_clear(count: float, noise: float, min_cell: int) -> bool:
    return count >= max(min_cell, _CLEAR_COUNT * noise)


def _sizes(groups: Groups, columns: Sequence[_Group], totals: Totals) -> Iterator[Row]:
    noise, min_cell = totals.noise, columns[0].min_cell
    yield [
        ROWS,
        "n",
        *(round(each.rows) if _is_clear(each.rows, each.rows_noise, min_cell) else HIDDEN for each in columns),
    ]
    if groups.left_out is not None:
        is_clear = _is_clear(groups.left_out, noise["label"], min_cell)
        yield [ROWS, f"left out: no {groups.by}", round(groups.left_out) if is_clear else HIDDEN]
    yield ["Noise", "in n", *(f"±{math.ceil(each.rows_noise):,}" for each in columns)]
    cells = (
        f"±{math.ceil(noise['columns'] * each.scale):,} ({100 * each.share_noise(noise['columns'], 0.5):.2g}%)"
        if each.is_clear
        else None
        for each in columns
    )
    yield ["Noise", "in other counts", *cells]


def _category(profile: Profile, columns: Sequence[_Group]) -> Iterator[Row]:
    def noise(one: tuple[list[float], float], other: tuple[list[float], float]) -> float:
        """The distance that noise alone would give. It bounds the error, since noise makes equal groups differ."""
        variance = one[1] ** 2 + other[1] ** 2
        shares = [max((a + b) / 2, math.sqrt(variance) / 2) for a, b in zip(one[0], other[0], strict=True)]
        return math.sqrt(variance * (sum(1 / share for share in shares) - len(shares)))

    compared = [each.shares(profile) for each in columns[1:] if each.is_clear]
    found = differences.over_pairs(lambda one, other: differences.of_categories(one[0], other[0]), compared)
    difference = _difference(found, differences.over_pairs(noise, compared))
    for place, name in enumerate(profile.bins.names()):
        yield [profile.name, name, *(each.counted(profile, place) for each in columns), None if place else difference]


def _number(profile: Profile, columns: Sequence[_Group]) -> Iterator[Row]:
    def mean(each: _Moments) -> str:
        deviation = _with_noise(each.deviation, each.deviation_noise) if each.has_deviation else HIDDEN
        return f"{_with_noise(each.mean, each.mean_noise)} ({deviation})"

    def noise(one: _Moments, other: _Moments) -> float:
        variance = (one.deviation**2 + other.deviation**2) / 2
        relative = (
            math.hypot(one.deviation * one.deviation_noise, other.deviation * other.deviation_noise) / 2 / variance
        )
        return math.hypot(one.mean_noise, other.mean_noise, (one.mean - other.mean) * relative) / math.sqrt(variance)

    moments = [each.moments(profile) for each in columns]
    compared = [
        own if own and own.has_deviation else None
        for own, each in zip(moments[1:], columns[1:], strict=True)
        if each.is_clear
    ]
    difference = _difference(*(differences.over_pairs(of, compared) for of in (differences.of_numbers, noise)))
    yield [profile.name, MEAN, *(mean(each) if each else HIDDEN for each in moments), difference]
    if profile.grid:
        yield [profile.name, MEDIAN, *(each.median(profile) for each in columns)]


def _histogram(profile: Profile, whole: _Group) -> Iterator[Row]:
    noise = math.ceil(profile.noise * whole.scale)
    for place, name in enumerate(profile.bins.names()):
        count = whole.count(profile, place)
        share_noise = percent(whole.share_noise(profile.noise, (count or 0) / whole.rows), 1)
        share = HIDDEN if count is None else percent(count, round(whole.rows))
        yield [profile.name, name, count or HIDDEN, noise, share, share_noise]


def _difference(found: float | None, noise: float | None) -> str:
    if found is None or noise is None or noise > max(_MOST_IN_DIFFERENCE, found / _CLEAR_COUNT):
        return HIDDEN
    return _with_noise(found, noise)


def _with_noise(value: float, noise: float) -> str:
    """To the noise's first digit, or its second if the first is 1."""
    place = place_of(noise / 2)
    return f"{written(value, place)}±{written(noise, place)}"
