"""The optimiser of `[train]`, its rate, and the step that the server takes under record-level distributed noise."""

import math

import torch
from torch import Tensor

from fedcore.aggregation import hooks
from fedcore.api.job import Job
from fedcore.api.sections import Train
from fedcore.api.strategy import Local
from fedcore.api.tensors import Bundle, Tensors


def build(train: Train, params: list[Tensor], lr: float) -> torch.optim.Optimizer:
    if train.optimizer == "adam":
        return torch.optim.Adam(params, lr=lr, weight_decay=train.weight_decay)
    return torch.optim.SGD(params, lr=lr, momentum=train.momentum, weight_decay=train.weight_decay)


def rate_in(job: Job, round: int) -> float:
    """The learning rate of a round. It is `lr` in the first after the warm-up, and `decay_to` × `lr` in the last."""
    train = job.train
    if round <= train.warmup:
        return train.lr * round / (train.warmup + 1)
    if train.schedule == "constant":
        return train.lr
    along = (round - train.warmup - 1) / max(job.rounds - train.warmup - 1, 1)
    if train.schedule == "exponential":
        return train.lr * math.pow(train.decay_to, along)
    left = 1 - along if train.schedule == "linear" else (1 + math.cos(math.pi * along)) / 2
    return train.lr * (train.decay_to + (1 - train.decay_to) * left)


def local_for(job: Job, round: int, start: Tensors, shared: Bundle, memory: Bundle) -> Local:
    """What a strategy knows in a round of one step."""
    train, lr = job.train, rate_in(job, round)
    return Local(
        start=start, shared=shared, memory=memory, lr=lr, steps=1, optimizer=train.optimizer, momentum=train.momentum
    )


def step_on_server(
    job: Job, round: int, params: Tensors, grads: Tensors, shared: Bundle, state: Bundle
) -> tuple[Tensors, Bundle]:
    """`correct` and one step, on a gradient whose noise is whole. Returns the change, and the optimiser's state.

    That state lasts from round to round here, since momentum that is reset after each single step would be none.
    """
    local = local_for(job, round, params, shared, memory={})
    moved = {name: param.clone() for name, param in params.items()}
    optimizer = build(job.train, list(moved.values()), local.lr)
    typed = {name: grads[name].to(param.dtype) for name, param in params.items()}
    for name, grad in hooks.correct(job.strategy, typed, params, local).items():
        moved[name].grad = grad.to(moved[name].dtype)
        optimizer.state[moved[name]] = {key: value.clone() for key, value in state.get(name, {}).items()}
    optimizer.step()
    kept = {name: dict(optimizer.state[param]) for name, param in moved.items()}
    return {name: moved[name].detach() - param for name, param in params.items()}, kept
