"""A client's result as whole numbers on a sum's grid, with any share of the noise, ready to be masked."""

from collections.abc import Collection
from dataclasses import replace

import torch

from fedcore.aggregation import hooks, robust
from fedcore.api.randomness import expand
from fedcore.api.tensors import Tensors
from fedcore.engine.messages import SumName
from fedcore.engine.plan import Plan
from fedcore.engine.state import Outcome
from fedcore.privacy.noise import Noise
from fedcore.secagg.grid import Grid
from fedcore.secagg.ring import Vector


def as_sealed(plan: Plan, outcome: Outcome, staleness: int, blocks: Collection[int]) -> Outcome:
    """What is left of a result once the cohort is known: only the blocks that are summed, and less if it is stale."""
    values, owners = outcome.values, plan.updates.owners
    if plan.blocks and blocks:
        kept = set(plan.blocks.tensors(blocks))
        values = {slot: value for slot, value in values.items() if slot not in owners or owners[slot] in kept}
    if staleness:
        factor = hooks.discount(plan.job.strategy, staleness)
        values = {slot: value * factor if slot in owners else value for slot, value in values.items()}
    return replace(outcome, values=values)


def encode(plan: Plan, name: SumName, grid: Grid, outcome: Outcome, reserved: bool) -> Vector:
    """`reserved` says that the client was in the sum that set this grid."""
    values, weight = outcome.values, outcome.weight
    if plan.is_robust(name):
        return robust.pack(values, grid)
    if noisy := plan.noisy.get(name):
        values = noisy.to_grid(values)
        if plan.noise == "distributed":
            values = noisy.add_noise(values, Noise(expand(outcome.noise_key)), plan.sharers(grid.members))
    if name == "scale":
        # Were the weights summed here too, the two totals would differ by that of a client who left between the sums.
        peaks = plan.updates.layout.magnitudes(values)
        return grid.encode({slot: weight * peak for slot, peak in peaks.items()}, 1.0)
    untrained = {slot.name: torch.zeros(()).expand(slot.shape) for slot in grid.slots if slot.name not in values}
    return grid.encode(values | untrained, weight, reserved)


def rounding(plan: Plan, grid: Grid, outcome: Outcome, vector: Vector, bases: Tensors) -> Tensors:
    """What a grid of few bits has left out of an update. The client adds it to its next."""
    sent, packed = grid.decode(vector.words()), plan.updates.layout.packed
    errors = {
        slot: value - sent.mean(slot, value.dtype) if slot in packed else torch.zeros_like(value)
        for slot, value in outcome.values.items()
        if slot in plan.updates.owners
    }
    return plan.updates.sketch.expand(errors, bases)
