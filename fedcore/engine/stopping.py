"""Early stopping, and the best model. Both follow from released scores, so they cost no privacy."""

from dataclasses import replace

import torch

from fedcore.aggregation.survey import PERSONAL, ROWS, Survey, all_scores
from fedcore.api.errors import InputError
from fedcore.api.job import Job
from fedcore.api.options import suggest
from fedcore.engine.state import Best, Record, ServerState


def watched(job: Job) -> str:
    default = f"{PERSONAL}loss" if job.personal and job.personal.keeps_layers else "loss"
    return job.evaluation.maximize or job.evaluation.minimize or default


def require_score(job: Job, metrics: Survey | None) -> None:
    names: list[str] = []
    if metrics:
        made_up = {name: torch.ones(spec.size, dtype=torch.float64) for name, spec in metrics.sums.items()}
        rows = torch.tensor([float(max(spec.size for spec in metrics.sums.values()))])
        names = list(all_scores(job.app, replace(metrics, min_cell=0).totals(made_up | {ROWS: rows}, noises=0)))
    if watched(job) not in names:
        key = "maximize" if job.evaluation.maximize else "minimize"
        cure = suggest(watched(job), names) if names else "Define its `metrics`."
        raise InputError(f'evaluation.{key}: the client app has no score "{watched(job)}".\n{cure}')


def watch(job: Job, state: ServerState, record: Record) -> ServerState:
    """Takes note of the round that has just ended."""
    if not (job.task == "train" and job.evaluation.watches and watched(job) in record.metrics):
        return state
    score, sign = record.metrics[watched(job)], 1 if job.evaluation.maximize else -1
    if state.best and sign * score <= sign * state.best.score:
        return replace(state, since_best=state.since_best + 1)
    best = Best(record.round, score)
    if job.evaluation.keep == "best":
        best = replace(best, model=state.model, totals=state.totals, totals_noises=state.totals_noises)
    return replace(state, best=best, since_best=0)


def is_over(job: Job, state: ServerState) -> bool:
    patience = job.evaluation.patience
    return state.record.round > job.rounds or (patience is not None and state.since_best >= patience)
