"""Harrell's C from a histogram of rows by event, time and risk, which adds across clients as C itself does not."""

from torch import Tensor


def pairs(counts: Tensor, coarse: bool) -> tuple[Tensor, Tensor]:
    """How many pairs are in the right order, with a tie in risk as half, and how many can be compared at all.

    `counts` has the shape (2, times, risks), with the censored rows first. Times in a fine bin are tied: an event
    there comes before a censored row, and two events cannot be compared. Those in a coarse bin are in unknown order:
    half of the events come before a censored row, and half of the pairs of events are in the right order.
    """
    censored, events = counts
    rows = censored + events
    later = rows.sum(0) - rows.cumsum(0) + (rows / 2 if coarse else censored)
    return (events * (later.cumsum(1) - later / 2)).sum(), (events.sum(1) * later.sum(1)).sum()


def concordance(counts: Tensor, coarse: bool, noise: float = 0.0) -> Tensor | None:
    """None if no pair can be compared. `noise` is the deviation of each count's."""
    right, comparable = pairs(counts, coarse)
    # In a coarse bin each count of events is multiplied by itself, which adds its noise's variance on average.
    excess = coarse * counts[1].numel() * noise**2 / 2
    return (right - excess / 2) / (comparable - excess) if comparable - excess >= 0.5 else None
