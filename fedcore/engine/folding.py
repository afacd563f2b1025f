"""What the server makes of an opened sum: the next model, or more of a survey's totals."""

import math
from collections.abc import Mapping
from dataclasses import replace

from fedcore.aggregation import client_level, hooks, optimizers, survey
from fedcore.aggregation.survey import ROWS
from fedcore.aggregation.updates import delta_slot, mean_loss
from fedcore.api.errors import PluginError, blame
from fedcore.api.options import overrides
from fedcore.api.randomness import Entropy
from fedcore.api.strategy import Aggregate
from fedcore.api.tuning import Tuning
from fedcore.engine.messages import Task
from fedcore.engine.plan import Plan
from fedcore.engine.state import ServerState
from fedcore.privacy.noise import Noise
from fedcore.secagg.grid import Sum


def complete_noise(plan: Plan, task: Task, total: Sum, clients: int, entropy: Entropy | None) -> Sum:
    """A sum on the public grid in its own units, with central noise if that is due. Any other sum as it is."""
    if (noisy := plan.noisy.get(task)) is None:
        return total
    whole = total.values
    if plan.noise == "central":
        assert entropy is not None
        whole = noisy.add_noise(whole, Noise(entropy), sharers=1)
    # Who was counted is public, so that is the denominator, whatever weight the uploads claim.
    return Sum(noisy.from_grid(whole), weight=float(clients), saturated=total.saturated)


def with_update(
    plan: Plan, state: ServerState, total: Sum, survivors: tuple[str, ...], population: int, blocks: Mapping[int, int]
) -> ServerState:
    """`blocks` has the number of clients who added to each, where they trained only some."""
    job, round, used_clip = plan.job, state.record.round, state.clip
    trained_in = {name: state.trained_in.get(name, round) for name in survivors}
    staleness = round - sum(trained_in.values()) / len(survivors)
    if job.privacy and state.clip is not None:
        values, clip = client_level.restore(total.values, state.clip, len(survivors), job.privacy, staleness)
        total, state = replace(total, values=values), replace(state, clip=clip)
    elif job.privacy and job.privacy.is_pooled_gradient:
        params = plan.updates.params(state.model)
        rows = state.rows_per_client * len(survivors)
        divisor = rows / optimizers.boost_in(job, round, state.tuning)
        grads = {name: total.values[delta_slot(name)] / divisor for name in params}
        shared = hooks.share(job.strategy, state.strategy)
        delta, optimizer = optimizers.step_on_server(job, round, params, grads, shared, state.optimizer)
        total = replace(
            total, values={delta_slot(name): part.double() * rows for name, part in delta.items()}, weight=rows
        )
        state = replace(state, optimizer=optimizer)

    record, shares = state.record, None
    if plan.blocks:
        shares = {
            name: count / len(survivors) for block, count in blocks.items() for name in plan.blocks.tensors([block])
        }
        record = replace(record, blocks={plan.blocks.names[block]: blocks[block] for block in sorted(blocks)})
    if job.cohort.asynchronous:
        record = replace(record, staleness=staleness)

    mean = plan.updates.mean(total, state.bases, shares)
    aggregate = Aggregate(mean=mean, weight=total.weight, clients=len(survivors), population=population, round=round)
    own = state.model | {name: state.model[name] + rest for name, rest in state.unsent.items()}
    model, strategy, measures = plan.updates.apply(own, state.strategy, total, aggregate)
    record = replace(record, status="updated", clients=len(survivors), clip=used_clip, measures=measures)
    counts = plan.keeps_memory or overrides(job.strategy, "select")
    return replace(
        state,
        model=model,
        strategy=strategy,
        counted=state.counted | trained_in if counts else {},
        bases=plan.updates.sketch.next_bases(state.bases, total.values),
        updates=state.updates + 1,
        record=replace(record, train_loss=mean_loss(total), contributors=list(survivors)),
    )


def with_survey(state: ServerState, total: Sum, clients: int, noises: float) -> ServerState:
    if any(value.shape != state.surveyed.get(name, value).shape for name, value in total.values.items()):
        # The groups before this one were summed by an earlier release, with other bins.
        state = replace(state, surveyed={}, surveyed_clients=0, surveyed_noises=0.0)
    return replace(
        state,
        surveyed={name: value + state.surveyed.get(name, 0.0) for name, value in total.values.items()},
        surveyed_clients=state.surveyed_clients + clients,
        surveyed_noises=state.surveyed_noises + noises,
    )


def scored(plan: Plan, state: ServerState) -> ServerState:
    """Notes the round's scores, from its totals."""
    app, metrics, values, noises = plan.job.app, plan.surveys[plan.closing], state.surveyed, state.surveyed_noises
    # A dishonest upload can make the count anything, and the record must still fit in a checkpoint.
    rows = min(max(round(float(values[ROWS])), 0), 2**63 - 1)
    record = replace(state.record, test_clients=state.surveyed_clients, test_rows=rows)
    if not plan.trains:
        record = replace(record, status="surveyed", clients=state.surveyed_clients)
    if plan.closing == "evaluation" and (rows or plan.budget):
        if survey.is_too_few(metrics.totals(values, noises)):
            return replace(state, record=record, surveyed={})
        released = survey.release(app, metrics, values, noises)
        record = replace(record, metrics=released.scores, metrics_noise=released.noise, lost_in_noise=released.lost)
    return replace(state, record=record)


def prepared(plan: Plan, state: ServerState) -> ServerState:
    """Sets up the first model from the statistics, and the strategy from the first model."""
    job, model = plan.job, state.model
    if state.surveyed_clients:
        statistics = plan.surveys["statistics"]
        totals = statistics.totals(state.surveyed, state.surveyed_noises)
        if statistics.sums and not job.start:
            with blame(job.app, "prepare"):
                given = job.app.prepare(totals)
                hooks.like(job.app, "prepare", given, {name: model[name] for name in given if name in model})
            if not all(tensor.isfinite().all() for tensor in given.values()):
                raise PluginError(
                    job.app, "prepare", "returned NaN or infinity. Allow for sums that are zero or noisy."
                )
            model = model | {name: tensor.detach().to(model[name].dtype) for name, tensor in given.items()}
        if job.privacy and job.privacy.is_pooled_gradient and statistics.sigmas:
            # A count within its own noise says only that there are few rows, and dividing by less would blow up.
            rows = max(totals.rows, statistics.sigmas[ROWS] * math.sqrt(state.surveyed_noises))
            state = replace(state, rows_per_client=rows / state.surveyed_clients)
    clip = job.privacy.clip if job.privacy and job.privacy.unit == "client" else None
    strategy, bases = hooks.init(job.strategy, plan.updates.params(model)), plan.updates.sketch.first_bases(job.seed)
    return replace(state, model=model, strategy=strategy, clip=clip, bases=bases, tuning=_tuning(plan, state))


def _tuning(plan: Plan, state: ServerState) -> Tuning | None:
    job, budget, totals, noise = plan.job, plan.budget, None, math.inf
    if not (plan.trains and budget and job.privacy and job.privacy.unit == "record"):
        return None
    if state.surveyed_clients and not job.start:
        totals = plan.surveys["statistics"].totals(state.surveyed, state.surveyed_noises)
        noise = budget.sigma(budget.update * plan.turns) * math.sqrt(state.surveyed_noises) / totals.rows
    with blame(job.app, "tune"):
        tuning = job.app.tune(totals, noise)
    if not isinstance(tuning, Tuning | None):
        raise PluginError(job.app, "tune", f"returned a {type(tuning).__name__}. Return a Tuning, or None.")
    return tuning
