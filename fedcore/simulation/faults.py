"""What goes wrong on purpose in a simulation: clients that vanish, and clients that send faulty updates."""

import random
from collections.abc import Collection, Iterable
from dataclasses import replace

import torch

from fedcore.api.job import Job
from fedcore.api.randomness import derive_seed
from fedcore.trusted import messages as m
from fedcore.trusted.outcome import Outcome
from fedcore.trusted.updates import HAS_LOSS, LOSS

STEPS = (m.Ready, m.Keys, m.Shares, m.Upload, m.Confirmation, m.Reveal)


def vanishing(job: Job, tag: m.Tag, clients: Iterable[str]) -> list[str]:
    """Those who fall silent somewhere in this attempt."""
    return [name for name in clients if _fate(job, tag, name)] if job.simulation and job.simulation.dropout else []


def is_silent(job: Job, tag: m.Tag, client: str, reply: type) -> bool:
    """Whether the client has vanished before this answer."""
    if reply not in STEPS or (fate := _fate(job, tag, client)) is None:
        return False
    step, in_scale = fate
    return STEPS.index(reply) >= step and (in_scale or tag.sum != m.SCALE)


def _fate(job: Job, tag: m.Tag, client: str) -> tuple[int, bool] | None:
    """The step from which on a client says nothing in this attempt, and whether that starts in a scale sum."""
    if not (job.simulation and job.simulation.dropout):
        return None
    draw = random.Random(derive_seed(job.seed, "dropout", tag.round, tag.attempt, client))
    vanishes, step, in_scale = draw.random() < job.simulation.dropout, draw.randrange(len(STEPS)), draw.random() < 0.5
    return (step, in_scale) if vanishes else None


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
