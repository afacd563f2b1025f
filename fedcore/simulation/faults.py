"""What goes wrong on purpose in a simulation: clients that vanish, and clients that send faulty updates."""

import random
from collections.abc import Collection
from dataclasses import replace

import torch

from fedcore.aggregation.updates import HAS_LOSS, LOSS
from fedcore.api.job import Job
from fedcore.api.randomness import derive_seed
from fedcore.engine import messages as m
from fedcore.engine.state import Outcome

STAGES = (m.Ready, m.Keys, m.Shares, m.Upload, m.Confirmation, m.Reveal)


def fate(job: Job, tag: m.Tag, client: str) -> tuple[type | None, bool]:
    """The answer from which on a client says nothing in this cohort, if any, and whether that starts in a scale sum."""
    if not (job.simulation and job.simulation.dropout):
        return None, False
    draw = random.Random(derive_seed(job.seed, "dropout", tag.round, tag.attempt, client))
    vanishes, stage, in_scale = draw.random() < job.simulation.dropout, draw.choice(STAGES), draw.random() < 0.5
    return stage if vanishes else None, in_scale


def faulty_clients(job: Job, clients: Collection[str]) -> list[str]:
    share = job.simulation.faulty if job.simulation and job.task == "train" else 0.0
    count = max(round(share * len(clients)), 1) if share else 0
    return sorted(random.Random(derive_seed(job.seed, "faulty")).sample(sorted(clients), count))


def spoil(job: Job, outcome: Outcome, client: str, round: int) -> Outcome:
    """The update alone. The client's weight, loss, statistics and metrics stay true."""
    assert job.simulation is not None
    generator, values = torch.Generator().manual_seed(derive_seed(job.seed, "fault", round, client)), {}
    for name, value in outcome.values.items():
        if name in (LOSS, HAS_LOSS):
            values[name] = value
        elif job.simulation.fault == "flip":
            values[name] = -job.simulation.fault_scale * value
        else:
            size = job.simulation.fault_scale * value.square().mean().sqrt()
            values[name] = size * torch.randn(value.shape, generator=generator, dtype=value.dtype)
    return replace(outcome, values=values)
