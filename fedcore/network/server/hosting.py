"""`fedcore server run`: gathers the clients, runs the job, and hands out the model."""

import json
import logging
import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from torch import nn

from fedcore.api import jobfile, plugins
from fedcore.api.comparison import as_table, differences
from fedcore.api.errors import InputError
from fedcore.api.job import Job, fitted_to, loose_delta
from fedcore.network.server import status
from fedcore.network.server.connections import ConnectionRegistry
from fedcore.network.server.driver import limits_for
from fedcore.network.server.gateway import Gateway
from fedcore.network.server.gathering import draw_up, gather, gather_openly, some_of
from fedcore.network.server.home import ServerHome
from fedcore.network.server.job_store import Terms
from fedcore.network.server.rounds import Checkpoint, Rounds
from fedcore.server import stopping
from fedcore.server.cohorts import GRACE_SECONDS, OPEN_GRACE_SECONDS
from fedcore.storage import start
from fedcore.storage.journal import Progress
from fedcore.storage.runs import RunFolder, Traffic, job_options, require_same_job
from fedcore.trusted.contract import Contract
from fedcore.trusted.offers import as_offered, as_read
from fedcore.trusted.work.workspace import Workspace

log = logging.getLogger("fedcore")


def enrol_only(home: ServerHome, metrics: str | None) -> None:
    """Serves until it is interrupted."""
    with _serving(home, metrics) as connections:
        log.info("There is no job, so the server only enrols clients. Stop it with Ctrl-C.")
        connections.wait(lambda: False, math.inf)


def host(
    home: ServerHome,
    job: Job,
    out: Path,
    resume: bool,
    metrics: str | None,
    progress: Progress,
    trained: nn.Module | None = None,
) -> dict[str, Any]:
    """Returns the run's summary."""
    job = job.model_copy(update={"simulation": None})
    _require_installed(job)
    _require_readable(job)
    folder = RunFolder(out)
    folder.check_free(resume)
    workspace = Workspace(job)
    contract, first = workspace.contract, start.first(workspace, trained, copy=False)
    with _serving(home, metrics, job) as connections, folder.claim(resume):
        saved = folder.read_checkpoint(Checkpoint)
        if saved is None and job.task == "train":
            job.app._vet_options()
        is_open = job.cohort.open
        roster = saved.terms.roster if saved else {} if is_open else draw_up(connections, contract)
        if (
            job.privacy
            and job.privacy.unit == "client"
            and (problem := loose_delta(job, len(roster) or contract.smallest))
        ):
            raise InputError(problem)
        if (job := fitted_to(job, len(roster))) is not contract.job:
            contract = (workspace := Workspace(job)).contract
        if saved is None:
            nonce = os.urandom(16)
            terms = Terms(contract.run_id(nonce), nonce, as_offered(job), roster)
            saved = Checkpoint(job_options(job), terms, [], first, Traffic())
        else:
            _resume(connections, contract, folder, saved)
        connections.gateway.limit(limits_for(contract, len(saved.terms.roster)))
        if is_open and not stopping.is_over(job, saved.server):
            gather_openly(connections, contract, saved)
            saved = replace(
                saved, terms=replace(saved.terms, roster=dict(connections.roster)), clients=sorted(connections.roster)
            )
            connections.gateway.limit(limits_for(contract, len(saved.clients)))
            folder.write_checkpoint(saved)
        elif not stopping.is_over(job, saved.server):
            accepted = gather(connections, contract, saved)
            if not saved.clients:
                saved = replace(saved, clients=accepted, refused=dict(connections.refused))
                folder.write_checkpoint(saved)
                connections.admit_only(accepted)
        rounds = Rounds(connections, workspace, folder, saved, progress)
        # The first model must not outlive the first round.
        del first, saved
        summary = rounds.run()
        _hand_out(connections, contract, folder, rounds.saved)
    return summary


@contextmanager
def _serving(home: ServerHome, metrics: str | None, job: Job | None = None) -> Iterator[ConnectionRegistry]:
    gateway = Gateway(home)
    connections = ConnectionRegistry(home, gateway)
    if job:
        connections.update(phase="waiting", job=job.name, rounds=job.rounds)
    with ExitStack() as stack:
        stack.enter_context(home.running("server"))
        if metrics:
            stack.enter_context(status.exporting(metrics, lambda: connections.status))
        stack.enter_context(gateway.listening())
        stack.callback(connections.refresh)
        log.info("Listening on %s.", " and ".join(gateway.bound))
        try:
            yield connections
        except BaseException as error:
            if job:
                connections.update(phase="failed" if isinstance(error, Exception) else "interrupted")
            raise


def _resume(connections: ConnectionRegistry, contract: Contract, folder: RunFolder, saved: Checkpoint) -> None:
    """Refuses a job other than the one that the clients accepted."""
    job = contract.job
    if (agreed := json.loads(saved.job)["rounds"]) != job.rounds:
        cure = f"Resume with --set rounds={agreed}, or choose another --out."
        raise InputError(f"{folder.path}: the clients agreed to {agreed} rounds, and the job has {job.rounds}.\n{cure}")
    require_same_job(folder.path, saved.job, job, 0)
    folder.require_fit(saved.server.model, contract.network)
    connections.refused |= saved.refused
    if not job.cohort.open:
        connections.admit_only(saved.clients)
    connections.update(round=max(saved.server.record.round - 1, 0))
    log.info("Resuming after round %d of %d.", connections.status.round, job.rounds)


def _require_installed(job: Job) -> None:
    for key in plugins.KEYS:
        if (plugin := getattr(job, key)) and ":" in (name := plugins.name_of(plugin)):
            raise InputError(
                f'{key}.name: "{name}" is a file, and clients run only code that their owners installed.\n'
                "Make it a package with an entry point, install that on the server and every client, and name it here."
            )


def _require_readable(job: Job) -> None:
    """Reads the job as a client will, since a client's refusal would not say what is wrong."""
    try:
        read = as_read(jobfile.parse(as_offered(job), "The job"))
    except ValidationError as error:
        raise InputError(jobfile.explain(error, "The job")) from None
    for key, ours, theirs in differences(as_table(job) | {"start": None}, read):
        raise InputError(
            f"{key}: clients would read {theirs!r} where the server has {ours!r}.\n"
            "An option must read back as it is written, and a file cannot hold None. Correct the plugin's option."
        )


def _hand_out(connections: ConnectionRegistry, contract: Contract, folder: RunFolder, saved: Checkpoint) -> None:
    registry, run = connections.home.registry, saved.terms.run
    connections.update(phase="completed", bytes_up=saved.traffic.bytes_up, bytes_down=saved.traffic.bytes_down)
    registry.owe(run, folder.path, [name for name in saved.clients if not connections.is_out(name)])
    connections.withdraw_offer()
    if contract.job.cohort.open:
        connections.end(
            run, connections.connected - set(saved.clients), "The run was complete before this client could join it."
        )
    due = registry.waiting_for(run)
    for name in due & connections.connected:
        connections.hand_out(name)

    grace = OPEN_GRACE_SECONDS if contract.job.cohort.open else GRACE_SECONDS

    def settled() -> bool:
        due.intersection_update(registry.waiting_for(run))
        return all(name not in connections.connected and connections.away_for(name) > grace for name in due)

    connections.wait(settled, contract.job.cohort.timeout)
    if due:
        cure = f"The next `fedcore server run`, with or without a job, hands it out if {folder.path} is still there."
        log.warning("The model has not reached %s. %s", some_of(due), cure)
