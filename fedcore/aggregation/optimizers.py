"""The optimiser of `[train]`, and the step that the server takes with it under record-level distributed noise."""

import torch
from torch import Tensor

from fedcore.aggregation import hooks
from fedcore.api.job import Job
from fedcore.api.sections import Train
from fedcore.api.strategy import Local
from fedcore.api.tensors import Bundle, Tensors


def build(train: Train, params: list[Tensor]) -> torch.optim.Optimizer:
    if train.optimizer == "adam":
        return torch.optim.Adam(params, lr=train.lr, weight_decay=train.weight_decay)
    return torch.optim.SGD(params, lr=train.lr, momentum=train.momentum, weight_decay=train.weight_decay)


def step_on_server(job: Job, params: Tensors, grads: Tensors, shared: Bundle, state: Bundle) -> tuple[Tensors, Bundle]:
    """`correct` and one step, on a gradient whose noise is whole. Returns the change, and the optimiser's state.

    That state lasts from round to round here, since momentum that is reset after each single step would be none.
    """
    local = Local(start=params, shared=shared, memory={}, lr=job.train.lr, steps=1)
    moved = {name: param.clone() for name, param in params.items()}
    optimizer = build(job.train, list(moved.values()))
    typed = {name: grads[name].to(param.dtype) for name, param in params.items()}
    for name, grad in hooks.correct(job.strategy, typed, params, local).items():
        moved[name].grad = grad.to(moved[name].dtype)
        optimizer.state[moved[name]] = {key: value.clone() for key, value in state.get(name, {}).items()}
    optimizer.step()
    kept = {name: dict(optimizer.state[param]) for name, param in moved.items()}
    return {name: moved[name].detach() - param for name, param in params.items()}, kept
