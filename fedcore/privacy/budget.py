"""How a run's (ε, δ) is divided among everything that a client releases."""

from dataclasses import dataclass
from typing import Self

from fedcore.api.sections import Privacy
from fedcore.privacy.accounting import ORDERS, best_order, noise_for, to_epsilon

COUNT_SHARE = 0.03
STATISTICS_SHARE = 0.07
CLIENT_EVALUATION_SHARE = 0.1


@dataclass(frozen=True)
class Cost:
    """Rényi DP spent at the budget's order, on the training rows and on the test rows."""

    train: float = 0.0
    test: float = 0.0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.train + other.train, self.test + other.test)

    def __mul__(self, times: int) -> "Cost":
        return Cost(self.train * times, self.test * times)


@dataclass(frozen=True)
class Budget:
    """The cost of each release.

    The order and every cost follow from the job alone. A client may then pick its sampling rate from its noisy count:
    adaptive composition (Mironov 2017, Proposition 1) holds at a fixed order, but not for one chosen afterwards.
    """

    order: float
    delta: float
    whole: float
    """What the whole run may cost one unit."""
    count: Cost
    statistics: Cost
    update: Cost
    evaluation: Cost

    @classmethod
    def divide(cls, privacy: Privacy, rounds: int, evaluations: int, has_statistics: bool) -> Self:
        """`rounds` is the most that one client trains in."""
        # The Skellam mechanism's bound is for whole orders.
        orders = ORDERS if privacy.noise == "local" else [order for order in ORDERS if order == int(order)]
        order = best_order(privacy.epsilon, privacy.delta, orders)
        # The margin keeps rounding in a long sum of costs from landing above ε.
        whole = (privacy.epsilon - to_epsilon(0, order, privacy.delta)) * (1 - 1e-9)
        count, statistics = COUNT_SHARE, STATISTICS_SHARE if has_statistics else 0.0
        evaluation, testing = Cost(test=whole / max(evaluations, 1)), 0.0
        if privacy.unit == "client":
            # A client's test rows are part of the same unit, and its weight is 1 whatever its count.
            testing = (CLIENT_EVALUATION_SHARE if rounds else 1.0) if evaluations else 0.0
            count, evaluation = 0.0, Cost(train=whole * testing / max(evaluations, 1))
        elif privacy.noise != "local":
            # Only the sum of the counts is needed, and it is one of the statistics.
            count, statistics = 0.0, count + statistics
        update = Cost(train=whole * (1 - count - statistics - testing) / max(rounds, 1))
        return cls(order, privacy.delta, whole, Cost(whole * count), Cost(whole * statistics), update, evaluation)

    def cost(self, task: str) -> Cost:
        """A description takes the place of an evaluation, in a job that has none."""
        cost: Cost = getattr(self, "evaluation" if task == "description" else task)
        return cost

    def epsilon(self, spent: Cost) -> float:
        """A unit is a training row or a test row, never both, so the two sides compose in parallel."""
        rdp = max(spent.train, spent.test)
        return max(to_epsilon(rdp, self.order, self.delta), 0.0) if rdp else 0.0

    def sigma(self, cost: Cost, share: float = 1.0, rate: float = 1.0, steps: int = 1) -> float:
        """The noise, per unit of sensitivity, that `share` of `cost` buys."""
        return noise_for(share * (cost.train + cost.test), rate, steps, self.order)
