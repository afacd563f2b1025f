"""Chooses the blocks that a client trains in a round, and holds the rest of the model still."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from fedcore.aggregation.blocks import Held
from fedcore.api.tensors import Tensors
from fedcore.engine.plan import Plan


def choose_blocks(plan: Plan, round: int) -> Held:
    if not (plan.blocks and plan.job.blocks):
        return ()
    return tuple(sorted(plan.blocks.in_turn(round)[: plan.job.blocks.most]))


@contextmanager
def only(trainable: Tensors, names: Collection[str]) -> Iterator[None]:
    for name, param in trainable.items():
        param.requires_grad_(name in names)
    try:
        yield
    finally:
        for param in trainable.values():
            param.requires_grad_(True)
