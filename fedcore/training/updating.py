"""The task "update": from the server's model to the values that a client puts into the round's sum."""

from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice

import torch

from fedcore.aggregation import hooks
from fedcore.aggregation.blocks import Held
from fedcore.aggregation.client_level import clip_update
from fedcore.aggregation.optimizers import local_for
from fedcore.aggregation.updates import Trained, delta_slot
from fedcore.aggregation.weights import snapshot
from fedcore.api.errors import PluginError
from fedcore.api.options import overrides
from fedcore.api.strategy import Local
from fedcore.api.tensors import Tensors
from fedcore.api.turns import Result
from fedcore.engine.state import Memory, Outcome
from fedcore.privacy.schedule import weight_of
from fedcore.training import own_loop
from fedcore.training.assignment import Assignment
from fedcore.training.dpsgd import PrivateGradients, clipped_sum, hooked
from fedcore.training.gpu import moved, placed
from fedcore.training.loop import PlainGradients, descend


@dataclass(frozen=True)
class Stepped:
    """A client's steps of this round, where they were taken together with other clients'."""

    params: Tensors
    result: Result


def update(task: Assignment, blocks: Held, stepped: Stepped | None) -> Outcome:
    privacy = task.plan.job.privacy
    if privacy and privacy.is_pooled_gradient:
        return _sum_gradients(task)
    outcome = _train(task, blocks, stepped)
    if privacy and privacy.unit == "client":
        return Outcome(clip_update(outcome.values, task.work.clip or privacy.clip), memory=outcome.memory)
    return outcome


def _sum_gradients(task: Assignment) -> Outcome:
    plan, model, rows = task.plan, task.plan.model.train(), task.data.train
    with placed(model), hooked(plan.job, model, task.isolation):
        units = torch.arange(rows.unit_count)
        sums = clipped_sum(plan.job, model, plan.weights.trainable, rows, units, task.isolation, task.work.tuning)
    return Outcome({delta_slot(name): total for name, total in sums.items()})


def _train(task: Assignment, blocks: Held, stepped: Stepped | None) -> Outcome:
    plan, job, work = task.plan, task.plan.job, task.work
    start = plan.updates.params(work.model)
    memory = work.memory or Memory(hooks.first_memory(job.strategy, start), {})
    if plan.blocks:
        start = {name: start[name] for name in plan.blocks.tensors(blocks)}
    local = local_for(job, work.round, start, work.shared, memory.strategy)
    result = _take_steps(task, local, stepped)

    weights = plan.weights
    values, next_memory = plan.updates.report(
        Trained(weights, work.model, replace(local, steps=result.steps or 0), result.loss)
    )
    # With weights, the totals of two blocks could differ by one client's rows.
    weight = 1.0 if blocks else float(result.rows)
    if not plan.keeps_memory:
        return Outcome(values, weight, blocks=blocks)
    residual: Tensors = {}
    if job.compression:
        values, residual = plan.updates.compress(values, _left_out(memory), work.bases)
    app_memory = memory.app if result.memory is None else moved(result.memory, "cpu")
    kept = Memory(
        {group: snapshot(part) for group, part in next_memory.items()},
        snapshot(weights.local | {name: weights.shared[name] for name in plan.personal}),
        {group: snapshot(part) for group, part in app_memory.items()},
        residual,
    )
    return Outcome(values, weight, kept, blocks=blocks)


def _take_steps(task: Assignment, local: Local, stepped: Stepped | None) -> Result:
    """Leaves the trained weights in `plan.model`."""
    plan, job = task.plan, task.plan.job
    if overrides(job.app, "fit"):
        result = own_loop.fit(job, plan.model, task.data.train, task.turn(), task.min_rows)
        if plan.updates.has_report and not result.steps:
            raise PluginError(job.app, "fit", "gave no `steps`, which the strategy needs. Add them to its Result.")
        return result
    if stepped:
        plan.weights.load(stepped.params)
        return stepped.result
    return _descend(task, local)


def _descend(task: Assignment, local: Local) -> Result:
    plan, job, rows = task.plan, task.plan.job, task.data.train
    gradients: PlainGradients | PrivateGradients
    with placed(plan.model.train()) as device:
        params = plan.weights.trainable
        if plan.budget and task.count is not None:
            weight = weight_of(task.count, plan.budget)
            gradients = PrivateGradients(
                job, plan.budget, plan.model, params, rows, weight, task.noise, task.isolation, task.work
            )
        else:
            weight, gradients = len(rows), PlainGradients(job, plan.model, params, rows)
        start, shared, memory = moved((local.start, local.shared, local.memory), device)
        there = replace(local, start=start, shared=shared, memory=memory, steps=gradients.steps)
        # Closed at once: a kept error would otherwise keep Opacus's hooks on the model for the next task.
        with closing(iter(gradients)) as each:
            descend(job, params, islice(each, task.most_steps), there)
    loss = gradients.mean_loss if isinstance(gradients, PlainGradients) else None
    return Result(rows=int(weight), loss=loss, steps=gradients.steps)


def _left_out(memory: Memory) -> Tensors:
    """All that compression has held back from earlier updates."""
    return memory.rounding | {
        slot: part + memory.rounding[slot] if slot in memory.rounding else part
        for slot, part in memory.residual.items()
    }
