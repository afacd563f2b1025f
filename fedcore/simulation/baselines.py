"""What to compare a run with. These read every client's rows directly, so no privacy guarantee covers them."""

import logging
import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from fedcore.aggregation import survey
from fedcore.api.errors import InputError, RunError
from fedcore.api.job import Job
from fedcore.api.options import overrides
from fedcore.api.tensors import Tensors
from fedcore.engine.plan import Plan
from fedcore.engine.server import first_state
from fedcore.simulation.clock import TimedFederation
from fedcore.simulation.devices import is_timed
from fedcore.simulation.federation import Federation
from fedcore.simulation.population import Population
from fedcore.storage import start
from fedcore.storage.runs import Traffic
from fedcore.training.examples import Examples, Split, pooled
from fedcore.training.scoring import score

log = logging.getLogger("fedcore")

Scores = dict[str, float]


def check(job: Job, population: Population, key: str = "--baselines") -> None:
    """Refuses a job whose models cannot be scored on all the clients' test rows. `key` is what asked for that."""
    if job.task != "train":
        raise InputError(f'{key}: a job whose task is "{job.task}" trains nothing to compare.\nLeave it out.')
    if overrides(job.app, "evaluate"):
        raise InputError(f"{key}: the client app keeps its data to itself, so none can be pooled.\nLeave it out.")
    if not any(len(data.test) for data in population.values()):
        raise InputError(f"{key}: there are no test rows to compare models on.\nRaise app.test_fraction.")
    if survey.declare(job.app, "metrics", private=False) is None:
        raise InputError(f"{key}: the client app has no metrics to compare models by.\nDefine its `metrics`.")


def compare(job: Job, population: Population, model: Tensors, advance: Callable[[int, int], None]) -> dict[str, Any]:
    """Scores on all the clients' test rows. `advance` is told how many of how many models are done."""
    test = pooled([data.test for data in population.values()])
    plain = _without_privacy(job)
    plain_alone = plain | {"strategy": {}, "cohort": {"min_size": 1}}
    together = {"pooled": Split(pooled([data.train for data in population.values()]), test)}
    runs = {("pooled", ""): (plain_alone, together)}
    if job.privacy:
        runs["federated_without_dp", ""] = (plain | _circumstances(job), dict(population))
    runs |= {("alone", name): (plain_alone, {name: data}) for name, data in population.items() if len(data.train)}

    results: dict[str, Any] = {"alone_by_client": {}}
    if not (job.personal and job.personal.keeps_layers):
        results["federated"] = score_model(Plan(Job(**plain)), model, test)
    for done, ((kind, client), (options, clients)) in enumerate(runs.items()):
        advance(done, len(runs))
        try:
            scores = _train_and_score(Job(**options), clients, test)
        except RunError as error:
            log.warning('The baseline "%s" failed: %s', f"{kind} {client}".strip(), error)
            continue
        (results["alone_by_client"] if client else results)[client or kind] = scores
    advance(len(runs), len(runs))
    if alone := list(results["alone_by_client"].values()):
        shared = [name for name in alone[0] if all(name in scores for scores in alone)]
        results["alone"] = {name: statistics.fmean(scores[name] for scores in alone) for name in shared}
    return results


def _without_privacy(job: Job) -> dict[str, Any]:
    """The same job with plain sums, no dropouts, and no metrics on the way."""
    options = {name: getattr(job, name) for name in ("rounds", "seed", "start", "app", "train", "strategy", "cohort")}
    if job.privacy and job.privacy.unit == "record":
        # Settings chosen for noisy, clipped gradients would sell the baselines short.
        options["train"] = {}
    return options | {"aggregation": {"method": "mean"}, "evaluation": {"every": job.rounds}}


def _circumstances(job: Job) -> dict[str, Any]:
    """What the federation without DP keeps, so that the gap to it is the price of DP alone."""
    devices = job.simulation.devices if job.simulation else None
    return {"compression": job.compression, "blocks": job.blocks, "simulation": {"devices": devices}}


def _train_and_score(job: Job, population: Population, test: Examples) -> Scores:
    plan = Plan(job)
    with _quiet():
        state = first_state(plan, start.read(job))
        for ended in (TimedFederation if is_timed(job) else Federation)(
            plan, population, state, {}, Traffic()
        ).rounds():
            state = ended.state
    return score_model(plan, state.model, test)


def score_model(plan: Plan, model: Tensors, test: Examples) -> Scores:
    plan.weights.load(model | plan.first_local)
    return score(plan.job, plan.model, test)[0]


@contextmanager
def _quiet() -> Iterator[None]:
    """A baseline's rounds are not the run's, so their notices would mislead."""

    def drop(_: logging.LogRecord) -> bool:
        return False

    log.addFilter(drop)
    try:
        yield
    finally:
        log.removeFilter(drop)
