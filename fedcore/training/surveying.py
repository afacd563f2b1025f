"""The tasks that train nothing: a client's sums for statistics, an evaluation or a description."""

import torch

from fedcore.aggregation import convergence
from fedcore.aggregation.finiteness import require_finite
from fedcore.aggregation.survey import HOOKS, PERSONAL, ROWS, Survey, by_model
from fedcore.api.tensors import Tensors
from fedcore.engine.state import Outcome
from fedcore.training import curvature, own_loop, tally
from fedcore.training.assignment import Assignment
from fedcore.training.fine_tuning import fine_tune
from fedcore.training.gpu import moved, placed


def survey(task: Assignment) -> Outcome:
    plan, work, privacy = task.plan, task.work, task.plan.job.privacy
    if work.task == "convergence":
        rows = task.data.train
        derivatives = curvature.derivatives(plan.job.app, curvature.in_float64(plan.model), rows)
        require_finite(packed := convergence.packed(*derivatives, len(rows)), f"{type(plan.job.app).__name__}.loss: ")
        return Outcome(packed)
    declared = plan.surveys[work.task]
    sums: Tensors = {}
    for prefix, specs in (by_model(declared.sums) or {"": {}}).items():
        if prefix == PERSONAL:
            fine_tune(plan, task.client, task.data.train, work, task.min_rows)
        part = _sum_over_examples(task, Survey(specs))
        sums |= {name if name == ROWS else prefix + name: total for name, total in part.items()}
    if privacy is None:
        hook = "evaluate" if task.data.test.opaque else HOOKS[work.task]
        require_finite(sums, f"{type(plan.job.app).__name__}.{hook}: ")
    elif privacy.noise == "local":
        sums = tally.with_local_noise(declared, sums, task.noise, task.count if work.task == "statistics" else None)
    return Outcome(sums)


def _sum_over_examples(task: Assignment, declared: Survey) -> Tensors:
    job, model, work = task.plan.job, task.plan.model.eval(), task.work
    examples = task.data.train if work.task == "statistics" else task.data.test
    if examples.opaque:
        result = own_loop.call(job, "evaluate", model, examples, task.turn())
        # A client that has a memory has trained, and so has shown that it has rows enough.
        if task.min_rows and work.memory is None:
            own_loop.require_rows(result, task.min_rows)
        return own_loop.sums(job.app, declared, result, private=job.privacy is not None)
    with placed(model) as device:

        def forward(inputs: torch.Tensor) -> torch.Tensor:
            return moved(model(inputs.to(device)), "cpu") if work.task == "evaluation" else inputs

        if job.privacy is None:
            return tally.exact(job.app, HOOKS[work.task], declared, examples, forward)
        sums = tally.bounded(job.app, HOOKS[work.task], declared, examples, forward, task.isolation)
    # With the unit "client" the client is one unit, so it adds the mean of its rows.
    units = max(examples.unit_count, 1) if job.privacy.unit == "client" else 1
    return {name: total / units for name, total in sums.items()}
