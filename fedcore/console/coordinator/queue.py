"""The queue, each job's answers and results, and starting or cancelling one."""

from starlette.responses import Response

from fedcore.api.errors import InputError
from fedcore.console.coordinator.curves import Course, course_of
from fedcore.console.coordinator.lists import paged
from fedcore.console.coordinator.trail import actor
from fedcore.console.web import Done, NotFound, Page, Visit, download, stored_report
from fedcore.network.server import jobs
from fedcore.network.server.health import health
from fedcore.network.server.home import ServerHome
from fedcore.network.server.job_store import JobStore
from fedcore.storage import contributions, spreadsheets
from fedcore.storage.runs import REPORT

_SPREADSHEETS = (*spreadsheets.FILES, contributions.FILE)


def show_all(home: ServerHome, visit: Visit) -> Page:
    entries = jobs.listing(home)
    values = {
        "unfinished": [entry for entry in entries if entry.is_unfinished],
        "page": paged([entry for entry in reversed(entries) if not entry.is_unfinished], visit),
        "has_clients": any(not member.revoked for member in home.registry.members().values()),
    }
    return Page("coordinator/jobs.html", values, live=True)


def show_one(home: ServerHome, visit: Visit) -> Page:
    entry, course, problem = _find(home, visit), Course(), ""
    try:
        course = course_of(entry.out) if entry.started else course
    except InputError as error:  # The job must stay within reach, to be cancelled.
        problem = str(error)
    values = {
        "job": entry,
        "text": JobStore(home.path).source(entry.id)[0],
        "page": paged(sorted(entry.answers.items(), key=lambda each: each[1].answer == "accepted"), visit),
        "health": {each.name: each for each in health(home)},
        "invited": list(home.registry.invited()),
        "course": course,
        "problem": problem,
        "has_report": _has(entry, REPORT),
        "spreadsheets": [name for name in _SPREADSHEETS if _has(entry, name)],
    }
    return Page("coordinator/job.html", values, live=True)


def report(home: ServerHome, visit: Visit) -> Response:
    return stored_report(_read(_find(home, visit), REPORT))


def spreadsheet(home: ServerHome, visit: Visit) -> Response:
    entry, name = _find(home, visit), visit.path["file"]
    if name not in _SPREADSHEETS:
        raise NotFound(f"Job {entry.id} has no such table of results.")
    return download(f"job-{entry.id}-{name}", _read(entry, name), "text/csv")


def start(home: ServerHome, visit: Visit) -> Done:
    jobs.start_now(home, id := _find(home, visit).id, by=actor())
    return Done(f"/jobs/{id}")


def cancel(home: ServerHome, visit: Visit) -> Done:
    jobs.cancel(home, id := _find(home, visit).id, by=actor())
    return Done(f"/jobs/{id}", f"Job {id} is cancelled. Each client frees the budget that the job has not spent.")


def _find(home: ServerHome, visit: Visit) -> jobs.Entry:
    for entry in jobs.listing(home):
        if entry.id == visit.path["id"]:
            return entry
    raise NotFound(f'There is no job "{visit.path["id"][:80]}".')


def _has(entry: jobs.Entry, name: str) -> bool:
    """The folder of a job that never started may since have gone to another."""
    return bool(entry.started) and (entry.out / name).is_file()


def _read(entry: jobs.Entry, name: str) -> bytes:
    if not _has(entry, name):
        raise NotFound(f"Job {entry.id} has no {name}.\nIt has not been written yet, or its folder has been moved.")
    return (entry.out / name).read_bytes()
