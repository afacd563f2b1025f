"""Harrell's C from a histogram of rows by event, time and risk, which adds across clients as C itself does not.

Counts have the shape (2, times, risks), with the censored rows first.
"""

from torch import Tensor

from fedcore_clients.scores.noisy_ranking import Counts, Ranking


def pairs(counts: Tensor) -> tuple[Tensor, Tensor]:
    """How many pairs are in the right order, with a tie in risk as half, and how many can be compared at all.

    Times in one bin are tied: an event there comes before a censored row, and two events cannot be compared.
    """
    censored, events = counts
    later = _after(censored + events) + censored
    return (events * (later.cumsum(1) - later / 2)).sum(), (events.sum(1) * later.sum(1)).sum()


def concordance(counts: Tensor) -> float | None:
    """None if no pair can be compared."""
    right, comparable = pairs(counts)
    return float(right / comparable) if comparable >= 0.5 else None


def noisy_concordance(counts: Counts) -> Ranking:
    """Under DP the bins of time are wide, and the order within one is unknown.

    Half of its events come before a censored row. Two of its events are in the right order half of the time, unless
    their times are equal and they cannot be compared.
    """
    events = counts.wide[1].sum(1)
    excess = len(events) * counts.occupied * counts.noise**2 / 2
    return Ranking(counts, _events_and_later, counts.relative_noise(1), excess, float(events @ events) / 2 - excess)


def _events_and_later(counts: Tensor) -> tuple[Tensor, Tensor]:
    rows = counts.sum(0)
    return counts[1], _after(rows) + rows / 2


def _after(rows: Tensor) -> Tensor:
    return rows.sum(0) - rows.cumsum(0)
