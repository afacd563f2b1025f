"""Ends jobs in the queue and in the trail, and sets both right when a server starts."""

from collections.abc import Iterator
from typing import Any

from fedcore.network.server.home import ServerHome
from fedcore.network.server.job_store import Entry, JobStore, State

_ABANDONED = "Its server was stopped, and started again without it.\nRepeat its command, with --resume."


def end(home: ServerHome, id: str, state: State, error: str | None = None) -> None:
    store = JobStore(home.path)
    if store.end(id, state, error):
        entry = store.entry(id)
        home.trail.append("ended", id=id, run=entry.run, job=entry.name, state=state)


def recover(home: ServerHome, hosted: str | None = None) -> None:
    """Notes what the queue stored just before a crash or a full disk, and ends the jobs of earlier commands."""
    entries = JobStore(home.path).entries()
    noted = {(event["event"], str(event.get("id"))) for event in home.trail.read()} if entries else set()
    for entry in entries:
        for event, fields in _events(entry):
            if (event, entry.id) not in noted:
                home.trail.append(event, id=entry.id, job=entry.name, late=True, **fields)
        # Such a job holds clients' budgets, and nobody has asked for it to go on without its command.
        if entry.attached and entry.is_unfinished and entry.id != hosted:
            end(home, entry.id, "failed", _ABANDONED)


def _events(entry: Entry) -> Iterator[tuple[str, dict[str, Any]]]:
    yield "submitted", {"who": entry.who, "why": entry.why}
    if entry.run:
        yield "offered", {"run": entry.run, "clients": list(entry.answers)}
    if entry.started:
        yield "started", {"run": entry.run, "clients": entry.accepted}
    if entry.state == "cancelled":
        yield "cancelled", {"run": entry.run}
    elif not entry.is_unfinished:
        yield "ended", {"run": entry.run, "state": entry.state}
