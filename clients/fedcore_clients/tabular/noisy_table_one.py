"""A study's Table 1 under DP: each figure with the noise that it carries."""

import math
from collections.abc import Iterator, Sequence

from fedcore.api import Table, Totals
from fedcore_clients.scores.suppression import HIDDEN, is_small
from fedcore_clients.tabular.description import Profile
from fedcore_clients.tabular.table_one import ALL, COUNTED, MISSING, Row, percent, withheld

_CLEAR = 2.0
"""A mean is shown only if its rows are this many times their count's noise."""


def noisy_tables(profiles: Sequence[Profile], totals: Totals, min_cell: int, *, by: str | None = None) -> list[Table]:
    label = profiles[0]
    rows, rows_noise = float(label.counts.sum()), label.noise * math.sqrt(label.bins.size - 1)
    if round(rows) < max(min_cell, 1):
        return [withheld(f"The count, with its DP noise of about ±{rows_noise:.0f}, is under {max(min_cell, 1)}")]
    numbers: list[Row] = []
    counts: dict[bool, list[Row]] = {False: [], True: []}
    for profile in profiles:
        names = [*profile.bins.names(), *[MISSING] * (profile is not label)]
        cells = list(_counts(profile, rows, rows_noise, min_cell))
        counts[profile.sums is not None] += [[profile.name, name, *cells[place]] for place, name in enumerate(names)]
        if profile.sums is not None:
            present = rows - float(profile.counts[0, -1])
            noise = rows_noise if profile is label else math.hypot(rows_noise, profile.noise)
            missing: Row = [0, 0] if profile is label else cells[-1][:2]
            numbers.append([profile.name, *_moments(profile, totals, present, noise, min_cell), *missing])

    note = (
        f"{COUNTED} Where the unit of privacy is a patient or a client, it counts once, as the mean of its rows. "
        "Every figure has DP noise, so counts do not add up; ± is about one standard deviation of it. Percentages "
        f"are of all rows. {HIDDEN} hides a mean or deviation that is lost in the noise"
    )
    note += f", or a noisy count from 1 to {min_cell - 1}." if min_cell > 1 else "."
    shares = [ALL, "±", "%", "± %"]
    tables = [
        Table(
            title="Rows", columns=["Group", "Rows", "±"], rows=[[ALL, round(rows), math.ceil(rows_noise)]], note=note
        ),
        Table(title="Numbers", columns=["Column", "Mean", "± mean", "SD", "± SD", "Missing", "±"], rows=numbers),
        Table(title="Categories", columns=["Column", "Value", *shares], rows=counts[False]),
        Table(title="Histograms", columns=["Column", "Range", *shares], rows=counts[True]),
    ]
    return [table for table in tables if table.rows]


def _counts(profile: Profile, rows: float, rows_noise: float, min_cell: int) -> Iterator[Row]:
    """Noisy counts do not add up to a total, so a small one needs no others hidden with it."""
    for noisy in profile.counts[0].tolist():
        count = min(max(round(noisy), 0), round(rows))
        if is_small(count, min_cell):
            yield [HIDDEN, math.ceil(profile.noise), HIDDEN, percent(profile.noise, rows)]
        else:
            noise = math.hypot(profile.noise, count / rows * rows_noise)
            yield [count, math.ceil(profile.noise), percent(count, round(rows)), percent(noise, rows)]


def _moments(profile: Profile, totals: Totals, present: float, present_noise: float, min_cell: int) -> Row:
    assert profile.sums is not None and profile.bins.column.range
    if present < max(min_cell, _CLEAR * present_noise):
        return [HIDDEN, None, HIDDEN, None]
    # These are on a scale where the declared range is −1 to 1, and the squares are less a half.
    mean, square = (profile.sums[0] / present).tolist()
    mean = min(max(mean, -1.0), 1.0)
    variance = min(max(square + 0.5 - mean**2, 0.0), 1 - mean**2)
    noise = totals.noise
    mean_noise = math.hypot(noise["values"], mean * present_noise) / present
    slips = noise["squares"], 2 * mean * noise["values"], (square - 2 * mean**2) * present_noise
    variance_noise = math.hypot(*slips) / present
    # Near 0 the root is too steep for its slope to say how far noise moves it.
    ends = math.sqrt(max(variance - variance_noise, 0.0)), math.sqrt(variance + variance_noise)
    deviation_noise = max(math.sqrt(variance) - ends[0], ends[1] - math.sqrt(variance))
    low, high = profile.bins.column.range
    half = (high - low) / 2
    deviation: Row = [half * math.sqrt(variance), half * deviation_noise] if variance else [HIDDEN, None]
    return [low + half * (1 + mean), half * mean_noise, *deviation]
