"""Tells which file a TOML block belongs in, and validates it as that."""

from pathlib import Path

import tomli_w

from fedcore import Job
from fedcore.api import Schema
from fedcore.flower.node import NodeFile
from fedcore.trusted.owner import schemas
from fedcore.trusted.owner.policy import Policy
from fedcore_clients.tables.sidecar import Sidecar

_DATA = {"path": "patients.csv", "name": "patients", "ledger": "ledger.sqlite"}


def model_of(table):
    """Keys that no one file has are taken for a job's, and so refused. None is a package's pyproject.toml."""
    if isinstance(table.get("project"), dict):
        return None
    if "kind" in table:
        return Schema
    return next((model for model in (Job, Policy, Sidecar, NodeFile) if table.keys() <= model.model_fields.keys()), Job)


def validate(table):
    """For any block but a job's."""
    model = model_of(table)
    if model is None:
        assert table["project"]["entry-points"].keys() <= {"fedcore.apps", "fedcore.strategies"}
    elif model is Schema:
        schemas.parse(tomli_w.dumps(table), "The page")
    else:
        whole = table | {"data": _DATA | table.get("data", {})} if model is Policy else table
        model.model_validate(whole, context={"folder": Path()})


def is_whole(job):
    return "name" in job.get("app", {}) and bool(job.get("simulation", {}).keys() & {"data", "files"})


def add(job, part):
    """The job with a few more lines. A table that names its own plugin or data replaces the job's."""
    return job | {
        key: job.get(key, {}) | value if isinstance(value, dict) and not value.keys() & {"name", "files"} else value
        for key, value in part.items()
    }
