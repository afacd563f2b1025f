"""The text of a job as clients are offered it, how they read it, and the id that follows from that text."""

from typing import Any

from fedcore.api import jobfile
from fedcore.api.job import Job
from fedcore.trusted.secagg import keys


def as_offered(job: Job) -> str:
    return jobfile.dumps(job.model_copy(update={"start": None, "simulation": None}))


def as_read(table: dict[str, Any]) -> Job:
    """A server's job, on a client. It has no folder, so it can name no file there and start no download."""
    return Job.model_validate(table, context={"folder": None})


def run_id(offered: str, nonce: bytes) -> bytes:
    """Of the text as it was sent. A hash of the job as it was read would differ between releases."""
    return keys.digest("run", offered, nonce)
