"""What one client's work on one task is done with."""

from dataclasses import dataclass

from fedcore.api.turns import Turn
from fedcore.engine.effects import Work
from fedcore.engine.plan import Plan
from fedcore.privacy.noise import Noise
from fedcore.training import own_loop
from fedcore.training.examples import Split
from fedcore.training.isolation import Isolation


@dataclass(frozen=True, kw_only=True)
class Assignment:
    plan: Plan
    """Its model holds the weights that the server sent."""
    client: str
    data: Split
    work: Work
    min_rows: int
    noise: Noise
    count: float | None
    """The noisy count of training units, under local noise."""
    isolation: Isolation
    most_steps: int | None = None
    """For a rehearsal."""

    def turn(self) -> Turn:
        """The same, as an app that owns its loop is told it."""
        return own_loop.turn_for(self.plan.job, self.client, self.work)
