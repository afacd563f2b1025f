"""What a client keeps of a completed run."""

import json
import logging

from fedcore.aggregation.weights import snapshot
from fedcore.api.errors import FedcoreError
from fedcore.api.job import Job, held_out
from fedcore.engine.plan import Plan
from fedcore.engine.state import ClientState
from fedcore.network.client.home import ClientHome
from fedcore.network.client.participation import STATE
from fedcore.storage import checkpoint, models
from fedcore.storage.homes import Home
from fedcore.storage.runs import EXHIBITS, JOB, MODEL, PERSONAL_MODEL, SUMMARY
from fedcore.training import examples
from fedcore.training.worker import Worker

log = logging.getLogger("fedcore")


def keep(home: ClientHome, folder: Home, text: str, model: bytes) -> None:
    """Whatever the server sent, the files are JSON. The summary goes last, as it marks the run complete."""
    try:
        summary = dict(json.loads(text))
    except (ValueError, TypeError, RecursionError):
        summary = {"format": 1, "status": "completed"}
    if model:
        folder.write(MODEL, model)
        try:
            _personalise(home, folder)
        except FedcoreError as error:
            log.warning("The personal model could not be made. %s", home.keep_private(error))
    if exhibits := summary.pop("exhibits", None):
        folder.write(EXHIBITS, json.dumps(exhibits).encode() + b"\n")
    folder.write(SUMMARY, json.dumps(summary, indent=2).encode() + b"\n")


def _personalise(home: ClientHome, folder: Home) -> None:
    """From the files alone, since the model may arrive long after the process that trained."""
    job, name = Job.load(folder.path / JOB), home.settings.name
    if not (job.personal and job.task == "train"):
        return
    plan = Plan(job)
    models.read_into(folder.path / MODEL, plan.model)
    state = checkpoint.read(folder.path / STATE, ClientState, "Restore it from a backup.")
    rows, _ = examples.load(job.app, home.policy().data.path)
    worker = Worker(plan, name, examples.split(rows, held_out(job), job.seed, name))
    folder.write(PERSONAL_MODEL, models.to_bytes(worker.personal_model(snapshot(plan.weights.shared), state)))
