"""`simulate`: checks a job, runs it in one process, and keeps its run folder."""

import copy
import json
import logging
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import nn

from fedcore.api.errors import InputError, RunError
from fedcore.api.job import Job, fitted_to
from fedcore.api.options import suggest
from fedcore.api.tensors import Tensors
from fedcore.engine import stopping
from fedcore.engine.forecast import too_small
from fedcore.engine.plan import Plan
from fedcore.engine.server import first_state
from fedcore.engine.state import ClientState, ServerState
from fedcore.report import reporting
from fedcore.simulation import baselines as comparison
from fedcore.simulation import partition, paths, population
from fedcore.simulation.faults import faulty_clients
from fedcore.simulation.federation import Federation
from fedcore.simulation.population import Population
from fedcore.storage import start
from fedcore.storage.journal import Journal, Progress
from fedcore.storage.runs import RunFolder, Traffic, job_options, require_same_job
from fedcore.storage.states import ClientStates
from fedcore.training.worker import Worker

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

    _personal: Callable[[str], nn.Module] = field(repr=False)

    def personal_model(self, client: str) -> nn.Module:
        """The model as one client uses it, with the layers that it kept and after any fine-tuning."""
        return self._personal(client)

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
    spilled: dict[str, int] = field(default_factory=dict)
    """The other clients' states, by the numbers of their files."""


def simulate(
    job: Job, *, data: Any = None, out: str | Path | None = None, baselines: bool = False, resume: bool = False
) -> Run:
    """Runs a job on simulated clients.

    `data` takes the place of files: a `Dataset` for each client, in a dict by name or a list, or one to deal out.
    `out` is the run folder; without one nothing is written. `baselines` also trains each client alone and all data
    pooled. `resume` carries on from the checkpoint in `out`. Raises `InputError` before training, and `RunError` after.
    """
    if not isinstance(job, Job):
        raise TypeError(f"simulate takes a Job, not {type(job).__name__}. Read a job file with Job.load(path).")
    return run(job, None if out is None else Path(out), baselines, resume, Progress(), data=data)


def run(
    job: Job,
    out: Path | None,
    baselines: bool,
    resume: bool,
    progress: Progress,
    trained: nn.Module | None = None,
    data: Any = None,
) -> Run:
    if resume and out is None:
        raise InputError("resume: there is no run folder to resume from.\nGive `out` as well.")
    folder = RunFolder(out) if out else None
    if folder:
        folder.check_free(resume)
    plan = Plan(population.complete(job) if data is None else job)
    clients = population.load(plan.job, data)
    if (job := fitted_to(plan.job, len(clients))) is not plan.job:
        plan = Plan(job)
    first = first_state(plan, start.read(job) if trained is None else trained)
    population.rehearse(plan, clients, first)
    if warning := too_small(plan, len(clients), population.training_units(job, clients)):
        log.warning("%s", warning)
    if baselines:
        comparison.check(job, clients)
    extras = _made_up(job, clients)

    with paths.chosen(plan, clients) as path, folder.claim(resume) if folder else nullcontext(), reporting(out):
        saved = Checkpoint(job_options(job), population.fingerprint(clients) if folder else b"", first, {}, Traffic())
        if folder:
            saved = _carry_on(folder, job, saved, resume)
        states, traffic = ClientStates(out, saved.clients, saved.spilled), replace(saved.traffic)
        federation = Federation(plan, clients, saved.server, states, traffic, perform=path.perform)
        with Journal(plan, folder, saved.server, len(clients), traffic, progress, extras | path.summary) as journal:
            for ended in federation.rounds():
                saved = Checkpoint(saved.job, saved.data, ended.state, states.held, traffic, spilled=states.spilled)
                journal.record(ended, saved)
                states.tidy()
        if baselines and saved.baselines is None:
            try:
                scores = comparison.compare(job, clients, saved.server.kept().model, progress.baselines)
            except InputError as error:
                raise RunError(f"The run is complete, but its baselines failed: {error}") from error
            saved = replace(saved, baselines=json.dumps(scores))
            if folder:
                folder.write_checkpoint(saved)
        if saved.baselines:
            journal.add("baselines", json.loads(saved.baselines))
        personal = _personal_models(plan, clients, saved.server.kept().model, states)
        if folder and job.personal and plan.trains:
            for name in clients:
                folder.write_personal(name, job, personal(name))
    return Run(
        # The plan's model is working space, which a personal model would overwrite.
        model=copy.deepcopy(journal.model()) if job.personal else journal.model(),
        history=journal.history,
        summary=journal.summary,
        exhibits=journal.findings.exhibits,
        _personal=personal,
    )


def _made_up(job: Job, clients: Population) -> dict[str, Any]:
    """What the summary says of the ways in which this run is not a real one."""
    extras: dict[str, Any] = {"simulated": True} | partition.describe(job, clients)
    if job.privacy and job.simulation and job.simulation.seeded_noise:
        log.warning(
            "simulation.seeded_noise is on: anyone with the seed can remove the noise. This run is NOT private."
        )
        extras["not_private"] = "the noise was drawn from the seed"
    if faulty := faulty_clients(job, clients):
        extras["faulty_clients"] = faulty
    return extras


def _personal_models(
    plan: Plan, clients: Population, model: Tensors, states: ClientStates
) -> Callable[[str], nn.Module]:
    def make(name: str) -> nn.Module:
        if not (plan.job.personal and plan.trains):
            raise InputError("This job makes no personal models.\nAdd a [personal] table to it, or use `model`.")
        if name not in clients:
            raise InputError(f'There is no client "{name}".\n{suggest(name, clients)}')
        worker = Worker(plan, name, clients[name])
        return copy.deepcopy(worker.personal_model(model, states.get(name, ClientState())))

    return make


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
    if not stopping.is_over(job, saved.server):
        log.warning("Resuming after round %d of %d.", rounds_done, job.rounds)
    else:
        log.warning("%s has no rounds left to do.", folder.path)
    return replace(saved, job=fresh.job)
