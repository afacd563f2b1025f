"""The queue, for commands and pages. These work from any process, whether or not the server is running."""

from pathlib import Path
from typing import TYPE_CHECKING

from fedcore.api.errors import InputError
from fedcore.disk.trail import account
from fedcore.network.server.home import ServerHome
from fedcore.network.server.job_store import Answer, Entry, JobStore

if TYPE_CHECKING:
    from fedcore.api.job import Job

__all__ = ["Answer", "Entry", "cancel", "find", "listing", "start_now", "submit"]


def submit(home: ServerHome, job: "Job", out: Path, *, resume: bool = False, by: str | None = None) -> str:
    """Returns the job's id, once it is safely stored. Raises `InputError` for a job that could not be offered.

    With `resume`, `out` may hold a run of this job that failed or was cancelled. `by` is whoever acts, for the trail.
    """
    from fedcore.network.server import submission  # It loads torch, which the other functions should not wait for.

    return submission.submit(home, job, out, resume, by or account())


def listing(home: ServerHome) -> list[Entry]:
    """Every job, oldest first."""
    return JobStore(home.path).entries()


def find(home: ServerHome, id: str) -> Entry:
    """Raises `InputError` if there is no such job."""
    return JobStore(home.path).entry(id)


def start_now(home: ServerHome, id: str, *, by: str | None = None) -> None:
    """Ends the wait for approvals: the job starts as soon as `Entry.needed` have accepted and no other is running.

    Raises `InputError` unless the job is waiting.
    """
    store = JobStore(home.path)
    entry = store.entry(id)
    if not store.request_start(id):
        raise InputError(f"Job {id} is {store.entry(id).state}.\nOnly a job that is waiting can be started.")
    if not entry.start_requested:
        home.trail.append("start_requested", id=id, run=entry.run, by=by or account())


def cancel(home: ServerHome, id: str, *, by: str | None = None) -> None:
    """Withdraws the offer, and stops the run if it has begun. Raises `InputError` if the job has ended."""
    store = JobStore(home.path)
    store.entry(id)
    if not store.end(id, "cancelled"):
        raise InputError(f"Job {id} is {store.entry(id).state} already.\nThere is nothing to cancel.")
    home.trail.append("cancelled", id=id, run=store.entry(id).run, by=by or account())
