"""Where a simulation's noise comes from."""

import os

from fedcore.api.job import Job
from fedcore.api.randomness import Entropy, expand
from fedcore.engine.effects import Work
from fedcore.secagg.keys import digest


def simulated_entropy(job: Job, purpose: str, *place: int | str) -> Entropy:
    """The system's randomness. With `simulation.seeded_noise`, a stream that follows from the seed and these parts."""
    if job.simulation and job.simulation.seeded_noise:
        return expand(digest(f"seeded {purpose}", job.seed, *place))
    return os.urandom


def entropy_for(job: Job, name: str, work: Work) -> Entropy:
    """A client's, which must not depend on the way in which it is simulated."""
    return simulated_entropy(job, "noise", name, work.round, work.task)
