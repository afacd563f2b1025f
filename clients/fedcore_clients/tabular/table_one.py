"""A study's Table 1 without DP: exact figures, overall and by group, with small cells suppressed."""

import math
from collections.abc import Iterator, Sequence

from fedcore.api import Table
from fedcore_clients.scores.suppression import HIDDEN, fewest, hidden, is_small
from fedcore_clients.tabular import differences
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
from fedcore_clients.tabular.groups import Groups
from fedcore_clients.tabular.quartiles import QUARTERS, Grid, Ranks


def exact_tables(groups: Groups, profiles: Sequence[Profile], min_cell: int, repeats: int, clamp: bool) -> list[Table]:
    sizes = [round(size) for size in groups.sizes]
    if sizes[0] + (groups.left_out or 0) - repeats < max(min_cell, 1):
        return [withheld(f"There are fewer than {max(min_cell, 1)} patients")]
    rows: list[Row] = [[ROWS, "n", *sizes]]
    if groups.by:
        rows.append([ROWS, "share", *(f"{percent(size, sizes[0]) or 0:.1f}%" for size in sizes)])
    if groups.left_out:
        rows.append([ROWS, f"left out: no {groups.by}", round(groups.left_out)])
    ranges: list[Row] = []
    notes = ["Some patients have several rows, and each row counts."] * bool(repeats)
    for profile in profiles:
        if profile.sums is not None:
            number = _Number(profile, min_cell, repeats)
            rows += number.rows()
            ranges += number.histogram()
            notes += number.notes()
        elif profile.name != groups.by:
            rows += _category(profile, min_cell, repeats)
    if any(HIDDEN in str(cell) for row in rows for cell in row[2:]):
        notes.append(
            f"{HIDDEN} hides a count of 1 to {min_cell - 1} patients, a figure that rests on so few, or one that "
            "would give such a figure away."
        )
    note = "Ranges with no rows are left out"
    if min_cell > 1:
        note += (
            ", and those with few are joined to a neighbour. Counts that would give a small one away are hidden with "
            f"{HIDDEN}, or their column is left out"
        )
    shares = [name for heading in groups.headings for name in (heading, "%")]
    histograms = Table(
        title=groups.title("Histograms"), columns=["Column", "Range", *shares], rows=ranges, note=f"{note}."
    )
    return [journal_table(groups, rows, list(dict.fromkeys(notes)), clamp), *[histograms] * bool(ranges)]


def _covered(patients: Sequence[Sequence[int]], min_cell: int, repeats: int) -> list[set[int]]:
    """The bins to hide, for all the rows and then for each group."""
    overall = hidden(patients[:1], min_cell, repeats=repeats)
    # The groups add up to the whole, so what is hidden there is hidden here, and always for every group.
    return [overall, *[hidden(patients[1:], min_cell, sorted(overall), repeats)] * (len(patients) - 1)]


def _category(profile: Profile, min_cell: int, repeats: int) -> Iterator[Row]:
    counts = profile.counts.round().long().tolist()
    covered = _covered(profile.patients.round().long().tolist(), min_cell, repeats)
    shares = [
        [count / sum(own[:-1]) for count in own[:-1]] if any(own[:-1]) else None for own in counts[1:] if any(own)
    ]
    found = differences.over_pairs(differences.of_categories, shares)
    difference = HIDDEN if covered[-1] else None if found is None else f"{found:.3f}"
    for place, name in enumerate([*profile.bins.names(), *[MISSING] * bool(counts[0][-1])]):
        cells = [
            HIDDEN if place in hide else counted(own[place], sum(own))
            for own, hide in zip(counts, covered, strict=True)
        ]
        yield [profile.name, name, *cells, None if place else difference]


class _Number:
    """What may be shown of one number. In each list, all the rows come first and then each group."""

    def __init__(self, profile: Profile, min_cell: int, repeats: int) -> None:
        assert profile.sums is not None
        self._profile, self._min_cell, self._repeats = profile, min_cell, repeats
        self._counts, self._patients = (each.round().long().tolist() for each in (profile.counts, profile.patients))
        self._sums, self._groups = profile.sums.tolist(), range(len(self._counts))
        self._is_whole = not round(self._sums[0][2])
        self._present = [
            max(known, fewest(own[:-1], repeats)) for known, own in zip(profile.present, self._patients, strict=True)
        ]
        pairs = [[present, own[-1]] for present, own in zip(self._present, self._patients, strict=True)]
        self._hides_missing = [1 in hide for hide in _covered(pairs, min_cell, repeats)]
        self._medians = [self._median(group) for group in self._groups] if profile.grid else []

    def rows(self) -> Iterator[Row]:
        name, telling = self._profile.name, _with_the_others([self._tells(group) for group in self._groups])
        moments = [self._moments(group) for group in self._groups]
        first = next((each for each, tells in zip(moments, telling, strict=True) if not tells and each[1]), None)
        means = [
            HIDDEN if telling[group] else self._mean(group, *moments[group], first and first[1])
            for group in self._groups
        ]
        compared = [
            None if mean is None or deviation is None else (mean, deviation)
            for (mean, deviation), own in zip(moments[1:], self._counts[1:], strict=True)
            if any(own)
        ]
        found = differences.over_pairs(differences.of_numbers, compared)
        # A third decimal would hand back digits that the means were denied.
        difference = None if found is None else written(found, -2 if self._hides_missing[-1] else -3)
        yield [name, MEAN, *means, HIDDEN if telling[-1] else difference]
        if self._medians:
            yield [name, MEDIAN, *self._medians]
        if self._counts[0][-1]:
            pairs = zip(self._counts, self._hides_missing, strict=True)
            yield [name, MISSING, *(HIDDEN if hides else counted(own[-1], sum(own)) for own, hides in pairs)]

    def notes(self) -> Iterator[str]:
        if self._medians and any(self._hides_missing):
            yield "Where a missing count is hidden, quartiles are not interpolated."
        if any("≈" in (cell or "") for cell in self._medians):
            yield "≈ marks a quartile that is rounded to tens or more."

    def histogram(self) -> Iterator[Row]:
        """No single range is hidden, since a quartile would bound its count."""
        closed = _with_the_others([self._hides_missing[group] or self._has_rare_value(group) for group in self._groups])
        if closed[0]:
            return
        rows, limits = self._counts[0], (self._min_cell, self._repeats)
        bins, parts = self._profile.bins.merged(rows, self._patients[:1], *limits)
        shared = self._profile.bins.merged(rows, self._patients, *limits)
        # One small group must not cost the whole most of its ranges.
        shown = (
            len(self._groups) if not closed[-1] and 2 * len(shared[1]) >= sum(any(rows[part]) for part in parts) else 1
        )
        bins, parts = shared if shown > 1 else (bins, parts)
        for name, part in zip(bins.names(self._is_whole), parts, strict=True):
            if sum(rows[part]):
                cells = [
                    cell for own in self._counts[:shown] for cell in (sum(own[part]), percent(sum(own[part]), sum(own)))
                ]
                yield [self._profile.name, name, *cells, *[HIDDEN] * (2 * len(self._groups) - len(cells))]

    def _moments(self, group: int) -> tuple[float | None, float | None]:
        (total, squares, _), present = self._sums[group], sum(self._counts[group][:-1])
        if present < 2:
            return total if present else None, None
        mean, deviation = total / present, math.sqrt(max(squares - total**2 / present, 0.0) / (present - 1))
        # Anything less is rounding, in cells of seven digits.
        return mean, deviation if deviation > 1e-7 * abs(mean) else 0.0

    def _mean(self, group: int, mean: float | None, deviation: float | None, usual: float | None) -> str | None:
        """To the third digit of the `usual` deviation, so that a row's figures line up."""
        if mean is None:
            return None
        place = max(min(place_of(usual or mean) - 2, 0), place_of(mean) - 6 if mean else -99)
        places = [place, place]
        if self._hides_missing[group]:
            # Given all its digits, a mean shows what it was divided by.
            third = min(place_of(mean) - 2, place_of(deviation or mean))
            places = [max(place, third), max(place, place_of(deviation or 0.0) - 2)]
        text = written(mean, places[0])
        return text if deviation is None else f"{text} ({written(deviation, places[1])})"

    def _median(self, group: int) -> str | None:
        profile, least = self._profile, self._min_cell
        assert isinstance(profile.grid, Grid) and profile.fine is not None and profile.fine_patients is not None
        # Against the whole's, the other groups' quartiles would place the few.
        if self._present[group] and _with_the_others([is_small(count, least) for count in self._present])[group]:
            return HIDDEN
        if not self._present[group]:
            return None
        rows, patients = profile.fine[group].round(), profile.fine_patients[group].round()
        ranks = Ranks(profile.grid, rows, patients, self._present[group], self._repeats)
        # Interpolating shows the count's remainder by four.
        interpolated = not self._hides_missing[group]
        low, middle, high = (
            ranks.quantile(share, self._is_whole, interpolated, least)
            if least < 2 or min(share, 1 - share) * self._present[group] >= least
            else None
            for share in QUARTERS
        )
        return HIDDEN if middle is None else f"{middle} ({HIDDEN if None in (low, high) else f'{low} to {high}'})"

    def _counts_values(self, group: int) -> bool:
        return not round(self._sums[group][2]) and self._profile.bins.counts_values(self._counts[group])

    def _has_rare_value(self, group: int) -> bool:
        return self._counts_values(group) and any(is_small(each, self._min_cell) for each in self._patients[group][:-1])

    def _tells(self, group: int) -> bool:
        """Whether the mean and deviation rest on too few patients, or are counts in disguise, as for 0s and 1s."""
        (total, squares, fractions), present = self._sums[group], sum(self._counts[group][:-1])
        if is_small(present, self._min_cell) or self._profile.telling[group]:
            return True
        if round(fractions) or not present:
            return False
        usual, below = round(total / present), math.floor(total / present)
        # Only two neighbouring numbers have (x − below)(x − below − 1) sum to 0.
        is_share = not round(squares - (2 * below + 1) * total + present * below * (below + 1))
        if self._has_rare_value(group) or (self._hides_missing[group] and (is_share or self._counts_values(group))):
            return True
        return is_small(round(squares - 2 * usual * total + present * usual**2), self._min_cell)


def _with_the_others(hide: Sequence[bool]) -> list[bool]:
    """With the whole, the other groups' figures would give away the one that is hidden."""
    return [hide[0], *[any(hide)] * (len(hide) - 1)]
