"""Trains the pooled baseline until it stops improving, so that it cannot hide how far a federation falls short."""

import math
from collections import deque
from collections.abc import Callable, Iterator

import torch

from fedcore.aggregation import convergence
from fedcore.aggregation.weights import Weights, snapshot
from fedcore.api.job import Job
from fedcore.api.randomness import derive_seed
from fedcore.api.tensors import Tensors
from fedcore.engine.plan import Plan
from fedcore.training import curvature
from fedcore.training.examples import Examples

Train = Callable[[Job, Examples], Iterator[Tensors]]
"""Gives the model after each of a job's rounds."""

_PRIOR_PRECISION = 0.01
"""Too weak to move an estimate, but it keeps the weights finite where a column separates the classes."""
_NEWTON_STEPS, _HALVINGS = 50, 30
_HELD_OUT, _FEWEST_HELD_OUT = 0.15, 10
_LONGER, _PATIENCE = 4, 10


def fit(job: Job, rows: Examples, train: Train) -> Tensors:
    plan = Plan(job)
    if "convergence" in plan.surveys:
        [first] = train(job.model_copy(update={"rounds": 1}), rows)
        return _by_newton(plan, first, rows)
    if job.train.schedule == "constant" and rows.unit_count * _HELD_OUT >= _FEWEST_HELD_OUT:
        return _by_early_stopping(plan, rows, train)
    # A schedule ends by settling down, and a few rows cannot tell one round from another.
    return _last(train(job, rows))


def _by_newton(plan: Plan, first: Tensors, rows: Examples) -> Tensors:
    plan.weights.load(first | plan.first_local)
    app, model = plan.job.app, curvature.in_float64(plan.model)
    params = Weights.of(model).trainable

    def objective(weights: Tensors) -> float:
        model.load_state_dict(weights, strict=False)
        penalty = sum(float(weight.square().sum()) for weight in weights.values())
        return curvature.total_loss(app, model, rows) + _PRIOR_PRECISION * penalty / 2

    # The first round's SGD may have overshot, where a loss is too flat for Newton's method.
    current = {name: torch.zeros_like(param) for name, param in params.items()}
    loss = objective(current)
    for _ in range(_NEWTON_STEPS):
        gradient, hessian = curvature.derivatives(app, model, rows)
        gradient += _PRIOR_PRECISION * torch.cat([weight.ravel() for weight in current.values()])
        step = convergence.newton(gradient, hessian + _PRIOR_PRECISION * torch.eye(len(hessian))).step
        if -gradient @ step < 1e-8:
            break
        for halvings in range(_HALVINGS):
            tried = convergence.moved(current, step / 2**halvings)
            if (lower := objective(tried)) < loss:
                break
        else:
            break
        current, loss = tried, lower
    return first | {name: weight.to(first[name].dtype) for name, weight in current.items()}


def _by_early_stopping(plan: Plan, rows: Examples, train: Train) -> Tensors:
    """A network can overfit, so some of the training patients choose its round. The test rows have no say."""
    job, groups = plan.job, rows.by_unit
    order = torch.randperm(len(groups), generator=torch.Generator().manual_seed(derive_seed(job.seed, "pooled")))
    is_held = torch.zeros(len(rows), dtype=torch.bool)
    is_held[[position for unit in order[: round(_HELD_OUT * len(groups))].tolist() for position in groups[unit]]] = True
    held, rest = (rows.select(side.nonzero()[:, 0]) for side in (is_held, ~is_held))
    best: Tensors = {}
    least, best_round = math.inf, 0
    for number, model in enumerate(train(job.model_copy(update={"rounds": _LONGER * job.rounds}), rest), 1):
        plan.weights.load(model | plan.first_local)
        if (loss := curvature.total_loss(job.app, plan.model.eval(), held)) < least or not best:
            best, least, best_round = snapshot(model), loss, number
        elif number - best_round >= _PATIENCE:
            break
    # The held-out patients are worth training on too, unless that would take long.
    return _last(train(job.model_copy(update={"rounds": best_round}), rows)) if best_round <= job.rounds else best


def _last(models: Iterator[Tensors]) -> Tensors:
    return deque(models, maxlen=1)[0]
