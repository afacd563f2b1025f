"""Counts of events and censored rows on a public grid of times, and the Kaplan-Meier estimates that they give.

Counts have the shape (groups, intervals + 1, 4). The last interval is for rows that outlast the grid. In each come the
events and the censored rows inside it, and then those exactly at its end. So if every time is on the grid, nothing is
lost. Otherwise a row that is censored inside an interval counts as at risk for half of it.
"""

import math

import torch
from scipy import stats
from torch import Tensor

KINDS = 4


def cells(targets: Tensor, step: Tensor, intervals: int, ends_apart: bool) -> Tensor:
    """Each row's place among a group's counts. Without `ends_apart` only the first two kinds are used."""
    steps, is_censored = targets[:, 1].double() / step, targets[:, 0] < 0.5
    # A time has seven digits.
    on_grid = ((steps - steps.round()).abs() < 1e-6 * steps) & (steps > 0.5)
    place = (steps.round().where(on_grid, steps.ceil()) - 1).clamp(0, intervals).long()
    if ends_apart:
        return place * KINDS + 2 * on_grid + is_censored
    return (place + (on_grid & is_censored)).clamp(max=intervals) * 2 + is_censored


def at_risk(counts: Tensor) -> Tensor:
    """For each group, how many rows reach each time of the grid, from 0."""
    after = counts.sum(2).flip(1).cumsum(1).flip(1)
    return after + torch.nn.functional.pad(counts[:, :-1, 2:].sum(2), (1, 0))


def risk_sets(counts: Tensor, early: bool = False) -> tuple[Tensor, Tensor]:
    """The events, and the rows at risk of them, with the shape (groups, intervals, 2): inside, and at the end.

    With `early`, rows are censored at a constant rate, and so before the middle on average. Counts cannot tell which is
    right, so where intervals are wide the difference is a part of the error.
    """
    entering = counts.sum(2).flip(1).cumsum(1).flip(1)[:, :-1]
    inside, censored, at_end, _ = counts[:, :-1].unbind(2)
    missed = 0.5 + early * ((censored + 2 * inside) / entering.clamp(min=1)).clamp(0, 2) / 12
    exposed = [entering - missed * censored, entering - inside - censored]
    return torch.stack([inside, at_end], 2), torch.stack(exposed, 2)


def log_survival(counts: Tensor, early: bool = False) -> Tensor:
    """At the end of each interval."""
    events, exposed = risk_sets(counts, early)
    return (1 - events / exposed.clamp(min=0.5)).clamp(min=1e-12).log().sum(2).cumsum(1)


def variance(counts: Tensor, noise: float) -> Tensor:
    """Of that logarithm: Greenwood's; and under DP, what the noise and the wide intervals add."""
    events, exposed = risk_sets(counts)
    sampling = (events.clamp(min=0) / (exposed * (exposed - events)).clamp(min=0.25)).sum(2).cumsum(1)
    if not noise:
        return sampling
    slopes: Tensor = torch.func.jacrev(log_survival)(counts)
    grouping = log_survival(counts, early=True) - log_survival(counts)
    return sampling + noise**2 * slopes[..., :2].square().sum((2, 3, 4)) + grouping**2


def log_rank(counts: Tensor, noise: float, inflation: float, usable: Tensor) -> tuple[float, int, float]:
    """The statistic, its degrees of freedom and its p-value, over the `usable` intervals."""

    def shares_of(exposed: Tensor) -> Tensor:
        return exposed / exposed.sum(0).clamp(min=0.5)

    def excess(cells: Tensor, early: bool = False) -> Tensor:
        events, exposed = (each[:, usable].flatten(1) for each in risk_sets(cells, early))
        return (events - shares_of(exposed) * events.sum(0)).sum(1)[1:]

    events, exposed = (each[:, usable].flatten(1).clamp(min=0) for each in risk_sets(counts))
    shares, deaths, rows = shares_of(exposed), events.sum(0), exposed.sum(0)
    # Under DP the intervals are wide, and their events far from tied.
    spread = deaths if noise else deaths * (rows - deaths).clamp(min=0) / (rows - 1).clamp(min=1)
    covariance = inflation * ((shares @ spread).diag() - (shares * spread) @ shares.T)[1:, 1:]
    if noise:
        slopes = torch.func.jacrev(excess)(counts)[..., :2].flatten(1)
        grouping = excess(counts, early=True) - excess(counts)
        covariance = covariance + noise**2 * slopes @ slopes.T + grouping.outer(grouping)
    statistic, freedom = float(excess(counts) @ covariance.pinverse() @ excess(counts)), len(counts) - 1
    return statistic, freedom, float(stats.chi2.sf(statistic, freedom))


def round_up(number: float) -> float:
    """To 1, 2 or 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10(number))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= number * (1 - 1e-9))


def joined(events: list[float], least: float) -> list[int]:
    """The intervals after which a curve may be shown, so that each of its steps has `least` events or more."""
    places, since = [], 0.0
    for place, count in enumerate(events):
        if (since := since + count) >= least:
            places.append(place)
            since = 0.0
    return places
