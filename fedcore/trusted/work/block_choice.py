"""Chooses the blocks that a client trains in a round, and holds the rest of the model still."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fedcore.api.tensors import Tensors
from fedcore.training.blocks import Blocks, Held
from fedcore.trusted.examples import Examples
from fedcore.trusted.work.memory_estimate import InsufficientMemory, MemoryEstimate, estimate_for
from fedcore.trusted.work.workspace import Workspace


def choose_blocks(workspace: Workspace, round: int, examples: Examples, own_limit: float | None) -> Held:
    """Empty for a job without blocks. Raises `InsufficientMemory` if there is nothing that the client could train."""
    blocks, options = workspace.blocks, workspace.job.blocks
    limits = own_limit, options.memory if options else None
    limit = min((each for each in limits if each is not None), default=None)
    if not (blocks and options):
        if limit is not None:
            _require_memory_for_all(workspace, estimate_for(workspace, examples), limit)
        return ()
    if limit is None:
        return tuple(sorted(blocks.in_turn(round)[: options.most]))

    estimate = estimate_for(workspace, examples)
    fitting = _fitting(blocks, estimate, limit)
    if not fitting:
        least = min(
            estimate.need(names, names) for names in (blocks.tensors([block]) for block in blocks.in_turn(round))
        )
        which = "this client's own limit" if limit == own_limit else "blocks.memory"
        raise InsufficientMemory(
            f"No block fits in {limit:,g} MB of memory: the smallest needs about {least:,} MB.\n"
            f"Raise {which}, or lower train.batch_size."
        )
    chosen: list[int] = []
    for block in blocks.in_turn(round):
        if block in fitting and estimate.need(blocks.tensors([*chosen, block]), blocks.tensors(fitting)) <= limit:
            chosen.append(block)
    return tuple(sorted(chosen[: options.most]))


def _fitting(blocks: Blocks, estimate: MemoryEstimate, limit: float) -> set[int]:
    """With compression each block that is ever trained leaves a residual, so dropping one makes room for others."""
    left = set(range(len(blocks.names)))
    while left:
        ever = blocks.tensors(left)
        need, costliest = max((estimate.need(blocks.tensors([block]), ever), block) for block in left)
        if need <= limit:
            break
        left.remove(costliest)
    return left


def _require_memory_for_all(workspace: Workspace, estimate: MemoryEstimate, limit: float) -> None:
    names = workspace.weights.trainable
    if (need := estimate.need(names, names)) > limit:
        cure = "Raise the limit" + (
            ", or ask for a job with [blocks] or a lower train.batch_size" * bool(workspace.contract.training)
        )
        raise InsufficientMemory(
            f"The job needs about {need:,} MB of memory, and this client's limit is {limit:,g} MB.\n{cure}."
        )


@contextmanager
def only(workspace: Workspace, blocks: Held, start: Tensors) -> Iterator[None]:
    """Meanwhile `workspace.weights.trainable` has just these blocks, and training them leaves `start` as it is."""
    if not (workspace.blocks and blocks):
        yield
        return
    trainable, names = workspace.weights.trainable, set(workspace.blocks.tensors(blocks))
    lent = {name: trainable[name].data for name in names if trainable[name].data_ptr() == start[name].data_ptr()}
    hook = workspace.model.register_forward_hook(_keep_differentiable)
    try:
        for name, param in trainable.items():
            param.requires_grad_(name in names)
        for name, tensor in lent.items():
            trainable[name].data = tensor.clone()
        yield
    finally:
        hook.remove()
        for name in trainable:
            # Looked up again, since a move to another device may have replaced it.
            param = workspace.model.get_parameter(name).requires_grad_(True)
            param.data = lent.get(name, param.data)


def _keep_differentiable(_: object, __: object, outputs: Any) -> Any:
    """The outputs may depend on none of the chosen blocks. Their gradient is then zero, and not an error."""

    def attach(output: Tensor) -> Tensor:
        is_cut_off = output.is_floating_point() and not output.requires_grad
        return output.detach().requires_grad_().clone() if is_cut_off else output

    return tree_map_only(Tensor, attach, outputs) if torch.is_grad_enabled() else outputs
