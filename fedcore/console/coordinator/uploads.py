"""Reads a job that came through a browser. Whoever sent it may use the page, but not the machine behind it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from fedcore.api import jobfile
from fedcore.api.errors import InputError
from fedcore.api.job import Job, checked
from fedcore.api.options import mistakes
from fedcore.trusted.offers import as_read


def read_job(text: str, source: str, completed: Mapping[str, Path]) -> Job:
    """It is read as a client reads an offer: with no folder, so it can name no file and start no download.

    `completed` has the folders of the server's own finished runs, by id. `start` may name only one of those.
    """
    table = jobfile.parse(text, source)
    jobfile.require_format(Job, table, source)
    table.pop("simulation", None)
    try:
        start = _earlier_run(table.pop("start", None), completed)
        job = as_read(table)
    except ValidationError as error:
        raise InputError(jobfile.explain(error, source, text, kind=Job)) from None
    return checked(job.model_copy(update={"start": start})) if start else job


def _earlier_run(given: Any, completed: Mapping[str, Path]) -> Path | None:
    if given is None:
        return None
    if not (isinstance(given, str) and given in completed):
        cure = 'Give its id, in "quotes", as its page shows it.' if completed else "There is none yet, so remove it."
        raise mistakes({"start": f"must name a job that this server has completed. {cure}"})
    return completed[given].resolve()
