"""Where a simulation's noise comes from."""

import os

from fedcore.api.job import Job
from fedcore.api.randomness import Entropy, expand
from fedcore.trusted.client.effects import Work
from fedcore.trusted.secagg.keys import digest


def simulated_key(job: Job, purpose: str, *place: int | str) -> bytes:
    """From the system's randomness. With `simulation.seeded_noise`, it follows from the seed and these parts."""
    if job.simulation and job.simulation.seeded_noise:
        return digest(f"seeded {purpose}", job.seed, *place)
    return os.urandom(32)


def simulated_entropy(job: Job, purpose: str, *place: int | str) -> Entropy:
    is_seeded = job.simulation and job.simulation.seeded_noise
    return expand(simulated_key(job, purpose, *place)) if is_seeded else os.urandom


def entropy_for(job: Job, name: str, work: Work) -> Entropy:
    """A client's, which must not depend on the way in which it is simulated."""
    return simulated_entropy(job, "noise", name, work.round, work.query)
