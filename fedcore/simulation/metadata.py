"""What the summary says of the ways in which a simulated run is not a real one."""

import logging
from collections.abc import Sequence
from typing import Any

from fedcore.api.job import Job
from fedcore.simulation import partition
from fedcore.simulation.population import Population

log = logging.getLogger("fedcore")


def made_up(job: Job, clients: Population, faulty: Sequence[str]) -> dict[str, Any]:
    metadata: dict[str, Any] = {"simulated": True} | partition.describe(job, clients)
    if job.privacy and job.simulation and job.simulation.seeded_noise:
        log.warning(
            "simulation.seeded_noise is on: anyone with the seed can remove the noise. This run is NOT private."
        )
        metadata["not_private"] = "the noise was drawn from the seed"
    if faulty:
        metadata["faulty_clients"] = list(faulty)
    return metadata
