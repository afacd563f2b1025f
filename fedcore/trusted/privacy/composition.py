"""Whether several jobs together stay within one data set's budget."""

from collections.abc import Sequence
from dataclasses import dataclass

from fedcore.trusted.privacy.accounting import best_order, to_epsilon


@dataclass(frozen=True)
class Spend:
    """A job's Rényi cost at its own order."""

    rdp: float
    order: float
    delta: float
    planned: float
    """What `rdp` comes to if the job runs to its end."""
    unit: str = "record"
    assumes: str | None = None
    """What the cost rests on that the client cannot check."""
    record: str | None = None
    """For the unit "record": what the client's schema took for one."""

    @property
    def epsilon(self) -> float:
        return max(to_epsilon(self.rdp, self.order, self.delta), 0.0) if self.rdp else 0.0


def fits(spends: Sequence[Spend], epsilon: float, delta: float) -> bool:
    """Whether the jobs, oldest first, pass two tests.

    Their ε must add up to no more than the budget, which is what an owner expects. And they must pass a Rényi filter
    (Feldman and Zrnic, 2021), which is what makes the whole (ε, δ)-private although each job was chosen after seeing
    the last. Adding up δ as well would do that too, but would let the first job use all of it.
    """
    spends = [spend for spend in spends if spend.rdp]
    if not spends:
        return True
    order = filter_order(spends[0], epsilon, delta)
    # Rényi divergence never falls as the order rises, so a cost at a higher order is a cost at this one too.
    return (
        all(spend.order >= order for spend in spends)
        and sum(spend.epsilon for spend in spends) <= epsilon
        and to_epsilon(sum(spend.rdp for spend in spends), order, delta) <= epsilon
    )


def filter_order(first: Spend, epsilon: float, delta: float) -> float:
    """It must be settled before anything is released, so it follows from the budget and the first job's plan alone.

    A lower order lets in larger jobs, and a higher one more of them.
    """
    most_left = epsilon - to_epsilon(0, first.order, first.delta)
    if most_left <= 0:
        return first.order
    # This suits the largest job that could come, were the first to stop at once.
    order = min(first.order, best_order(most_left, delta))
    if (least_left := most_left - first.planned) > 0:
        # But it must not shut out a job that takes just what the whole of the first one leaves.
        second = best_order(least_left, delta)
        if to_epsilon(first.planned + least_left - to_epsilon(0, second, delta), order, delta) > epsilon:
            return min(first.order, second)
    return order
