"""Early stopping, and the best model. Both follow from released scores, so they cost no privacy."""

from dataclasses import replace

from fedcore.api.job import Job
from fedcore.results.scores import watched
from fedcore.server.state import Best, Record, ServerState


def watch(job: Job, state: ServerState, record: Record) -> ServerState:
    """Takes note of the round that has just ended."""
    if not (job.task == "train" and job.evaluation.watches and watched(job) in record.metrics):
        return state
    score, sign = record.metrics[watched(job)], 1 if job.evaluation.maximize else -1
    if state.best and sign * score <= sign * state.best.score:
        return replace(state, best=replace(state.best, since=state.best.since + 1))
    best = Best(record.round, score)
    return replace(
        state, best=replace(best, model=state.model, sums=state.sums) if job.evaluation.keep == "best" else best
    )


def is_over(job: Job, state: ServerState) -> bool:
    patience, since = job.evaluation.patience, state.best.since if state.best else 0
    return state.record.round > job.rounds or (patience is not None and since >= patience)
