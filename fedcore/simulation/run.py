"""`simulate`: checks a job, runs it in one process, and keeps its run folder."""

import json
import logging
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

from fedcore.api.errors import InputError, RunError
from fedcore.api.job import Job, fitted_to
from fedcore.engine.forecast import too_small
from fedcore.engine.plan import Plan
from fedcore.engine.server import first_state
from fedcore.engine.state import ClientState, ServerState
from fedcore.report import reporting
from fedcore.simulation import baselines as comparison
from fedcore.simulation import population
from fedcore.simulation.federation import Federation
from fedcore.storage.journal import Journal, Progress
from fedcore.storage.runs import RunFolder, Traffic, job_options, require_same_job

log = logging.getLogger("fedcore")


@dataclass(frozen=True, kw_only=True)
class Run:
    """A finished run."""

    model: nn.Module
    """The trained model, in evaluation mode."""
    history: list[dict[str, Any]]
    """A dict for each round, as in metrics.jsonl."""
    summary: dict[str, Any]
    """As in summary.json."""
    exhibits: list[dict[str, Any]]
    """The report's curves and tables, as in exhibits.json."""

    @property
    def metrics(self) -> dict[str, float]:
        """The final model's scores on the clients' test rows."""
        return dict(self.summary["metrics"])


@dataclass(frozen=True)
class Checkpoint:
    job: str
    data: bytes
    server: ServerState
    clients: dict[str, ClientState]
    traffic: Traffic
    baselines: str | None = None
    """As JSON. They describe this model, so the next round drops them."""


def simulate(job: Job, *, out: str | Path | None = None, baselines: bool = False, resume: bool = False) -> Run:
    """Runs a job on simulated clients.

    `out` is the run folder; without one nothing is written. `baselines` also trains each client alone and all data
    pooled. `resume` carries on from the checkpoint in `out`. Raises `InputError` before training, and `RunError` after.
    """
    if not isinstance(job, Job):
        raise TypeError(f"simulate takes a Job, not {type(job).__name__}. Read a job file with Job.load(path).")
    return run(job, None if out is None else Path(out), baselines, resume, Progress())


def run(
    job: Job, out: Path | None, baselines: bool, resume: bool, progress: Progress, trained: nn.Module | None = None
) -> Run:
    if resume and out is None:
        raise InputError("resume: there is no run folder to resume from.\nGive `out` as well.")
    folder = RunFolder(out) if out else None
    if folder:
        folder.check_free(resume)
    plan = Plan(population.complete(job))
    clients = population.load(plan.job)
    if (job := fitted_to(plan.job, len(clients))) is not plan.job:
        plan = Plan(job)
    first = first_state(plan, trained)
    population.rehearse(plan, clients, first)
    if warning := too_small(plan, len(clients), population.training_units(job, clients)):
        log.warning("%s", warning)
    if baselines:
        comparison.check(job, clients)
    seeded = bool(job.privacy and job.simulation and job.simulation.seeded_noise)
    if seeded:
        log.warning(
            "simulation.seeded_noise is on: anyone with the seed can remove the noise. This run is NOT private."
        )

    with folder.claim(resume) if folder else nullcontext(), reporting(out):
        saved = Checkpoint(job_options(job), population.fingerprint(clients) if folder else b"", first, {}, Traffic())
        if folder:
            saved = _carry_on(folder, job, saved, resume)
        federation = Federation(plan, clients, saved.server, saved.clients, replace(saved.traffic))
        extras = {"simulated": True} | ({"not_private": "the noise was drawn from the seed"} if seeded else {})
        with Journal(plan, folder, saved.server, len(clients), federation.traffic, progress, extras) as journal:
            for ended, states in federation.rounds():
                saved = replace(saved, server=ended.state, clients=states, traffic=federation.traffic, baselines=None)
                journal.record(ended, saved)
        if baselines and saved.baselines is None:
            try:
                scores = comparison.compare(job, clients, saved.server.model, progress.baselines)
            except InputError as error:
                raise RunError(f"The run is complete, but its baselines failed: {error}") from error
            saved = replace(saved, baselines=json.dumps(scores))
            if folder:
                folder.write_checkpoint(saved)
        if saved.baselines:
            journal.add("baselines", json.loads(saved.baselines))
    return Run(
        model=journal.model(), history=journal.history, summary=journal.summary, exhibits=journal.findings.exhibits
    )


def _carry_on(folder: RunFolder, job: Job, fresh: Checkpoint, resume: bool) -> Checkpoint:
    saved = folder.read_checkpoint(Checkpoint)
    if saved is None:
        if resume:
            log.warning("%s holds no run to resume, so this one starts from the beginning.", folder.path)
        folder.write_checkpoint(fresh)
        return fresh
    rounds_done = max(saved.server.record.round - 1, 0)
    require_same_job(folder.path, saved.job, job, rounds_done)
    if saved.data != fresh.data:
        cure = "Restore the data, or choose another --out."
        raise InputError(f"{folder.path}: the clients' data has changed since this run began.\n{cure}")
    folder.require_fit(saved.server.model, fresh.server.model)
    folder.history()  # A damaged line is refused here, before anything is said about resuming.
    if rounds_done < job.rounds:
        log.warning("Resuming after round %d of %d.", rounds_done, job.rounds)
    else:
        log.warning("%s has no rounds left to do.", folder.path)
    return replace(saved, job=fresh.job)
