"""The server's audit trail, in words and as files."""

import json
from dataclasses import dataclass

from starlette.responses import Response

from fedcore.console.coordinator.lists import paged
from fedcore.console.web import Page, Visit, download
from fedcore.disk.trail import Event, account
from fedcore.network.server.home import ServerHome
from fedcore.network.server.job_store import reason_for
from fedcore.storage import trail_export

_WORDS = {
    "trail_began": "The trail began.",
    "head_lost": "The record of the trail's end was found missing.",
    "moved": "The server moved to {address}.",
    "invited": "{client} was invited.",
    "enrolled": "{client} joined.",
    "renewed": "{client} renewed its certificate.",
    "revoked": "{client} was revoked.",
    "submitted": "The job was submitted.",
    "offered": "The job was offered to the clients.",
    "answered": "{client} {answer} the job.",
    "start_requested": "The job was told to start without further answers.",
    "started": "The job started.",
    "opened": "The server added up the clients' parts, in round {round}.",
    "cancelled": "The job was cancelled.",
    "ended": "The job ended: {state}.",
}
_PLAIN = ("number", "time", "event", "hash", "by", "id")


@dataclass(frozen=True)
class Row:
    event: Event
    words: str
    detail: str


def actor() -> str:
    """The link is not a person's own, so the trail can only name the account that serves the page."""
    return f"the console of {account()}"


def show(home: ServerHome, visit: Visit) -> Page:
    found, with_sums = home.trail.inspect(), "sums" in visit.query
    events = [event for event in found.events if with_sums or event["event"] != "opened"]
    values = {"found": found, "hidden": len(found.events) - len(events), "page": paged(rows(events), visit)}
    return Page("coordinator/trail.html", values)


def as_json(home: ServerHome, visit: Visit) -> Response:
    return download("trail.json", json.dumps(home.trail.read(), indent=2), "application/json")


def as_csv(home: ServerHome, visit: Visit) -> Response:
    return download("trail.csv", trail_export.as_csv(home.trail.read()), "text/csv")


def rows(events: list[Event]) -> list[Row]:
    """Newest first."""
    return [_row(event) for event in reversed(events)]


def _row(event: Event) -> Row:
    try:
        words = _WORDS[event["event"]].format_map(event)
    except KeyError:
        rest = {key: value for key, value in event.items() if key not in _PLAIN}
        return Row(event, event["event"].replace("_", " ").capitalize(), json.dumps(rest, ensure_ascii=False))
    if event.get("answer") == "refused":
        return Row(event, words, f"Why: {reason_for(str(event.get('reason')))}.")
    return Row(event, words, f"Its name: “{event['job']}”" if "job" in event else "")
