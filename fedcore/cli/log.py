"""`fedcore server log` and `fedcore client log`."""

import json
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedcore.api.errors import FedcoreError, InputError, RunError
from fedcore.cli.arguments import JsonOption
from fedcore.cli.console import say
from fedcore.storage import trail_export

if TYPE_CHECKING:
    from fedcore.disk.trail import Event, Inspection, Trail

CsvOption = Annotated[bool, typer.Option("--csv", help="Print CSV.")]
HeadOption = Annotated[
    str | None, typer.Option(metavar="HASH", help="A head that you kept elsewhere, which the trail must still hold.")
]

_ABRIDGED = {"run": 8, "terms": 32, "identity": 16}
_MOST_PROBLEMS = 20


def server_log(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The server's folder.")],
    as_json: JsonOption = False,
    as_csv: CsvOption = False,
    head: HeadOption = None,
) -> None:
    """Show the audit trail: who was let in, what was offered, who answered, and whose parts each sum held."""
    from fedcore.network.server.home import ServerHome

    trail = ServerHome(folder).trail
    found = _print(trail, as_json, as_csv, head)
    _conclude(trail, found, head, [])


def client_log(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The client's folder.")],
    as_json: JsonOption = False,
    as_csv: CsvOption = False,
    head: HeadOption = None,
    against: Annotated[
        Path | None, typer.Option(metavar="FILE", help="What `fedcore server log --json` printed, to compare with.")
    ] = None,
) -> None:
    """Show the audit trail: what was offered, who approved it, and what left."""
    from fedcore.storage import opened
    from fedcore.trusted.owner import releases
    from fedcore.trusted.owner.home import ClientHome

    home, theirs = ClientHome(folder), _read_export(against) if against else []
    found = _print(home.trail, as_json, as_csv, head)
    try:
        problems = releases.disagreements(home.trail, home.ledger(home.policy()))
    except FedcoreError as error:
        problems = [f"The trail could not be compared with the ledger. {error}"]
    for event in opened.unmatched(theirs, found.events, home.settings.name):
        where = f"the {event.get('query')!r} of {releases.place(event)}"
        problems.append(f"The server counts this client in {where}, and the trail has no such release.")
    _conclude(home.trail, found, head, problems)
    say("It agrees with the ledger" + (f", and with {against}." if against else "."))


def _print(trail: "Trail", as_json: bool, as_csv: bool, head: str | None) -> "Inspection":
    if as_json and as_csv:
        raise InputError("--json and --csv do not go together.\nChoose one.")
    if head is not None and not re.fullmatch(r"[0-9a-fA-F]{64}", head):
        raise InputError(f'--head: "{head}" is not a hash.\nGive all 64 characters that this command printed earlier.')
    if not trail.path.exists():
        with suppress(RunError):  # A backup may be read-only.
            trail.begin(late=True)
    found = trail.inspect()
    if as_json:
        print(json.dumps(found.events, indent=2))
    elif as_csv:
        print(trail_export.as_csv(found.events), end="")
    else:
        print("\n".join(map(trail_export.printable, _as_table(found.events))))
    return found


def _conclude(trail: "Trail", found: "Inspection", head: str | None, disagreements: list[str]) -> None:
    sys.stdout.flush()
    if any(event["event"] == "trail_began" and event.get("late") for event in found.events[:1]):
        say(f"This folder is older than its trail, which holds nothing from before {_when(found.events[0])} UTC.")
    breaks = list(found.breaks)
    if head and not any(event.get("hash") == head.lower() for event in found.events):
        breaks.append("No entry has the hash given as --head, so the trail was rewritten, cut off or restored.")
    if breaks:
        say(f"THE TRAIL IS BROKEN: {trail.path}", "bold red")
    problems = breaks + disagreements
    for problem in problems[:_MOST_PROBLEMS]:
        say(problem, "red")
    if more := problems[_MOST_PROBLEMS:]:
        say(f"And {len(more):,} more.", "red")
    if breaks:
        say("Keep the folder as it is, and compare it with a backup and with the other side's trail.")
    else:
        say(f"The chain is whole. Its head is entry {found.head.number}, with the hash {found.head.hash}")
    if problems:
        raise typer.Exit(1)


def _as_table(events: list["Event"]) -> list[str]:
    """Laid out by hand, since a year's trail would take rich minutes."""
    rows = [("No.", "When (UTC)", "Event", "Details")]
    rows += [(str(event.get("number", "")), _when(event), event["event"], _details(event)) for event in events]
    numbers, names = (max(len(row[column]) for row in rows) for column in (0, 2))
    return [f"{number:>{numbers}}  {time:19}  {name:{names}}  {rest}".rstrip() for number, time, name, rest in rows]


def _details(event: "Event") -> str:
    details = []
    for key, value in event.items():
        if key in _ABRIDGED:
            details.append(f"{key} {str(value)[: _ABRIDGED[key]]}")
        elif key == "by_hand":
            details.append("by hand" if value else "automatically")
        elif key not in (*trail_export.FIRST, "hash", "format"):
            # In quotes, so that a job's name cannot pass for further details.
            details.append(key if value is True else f"{key} {json.dumps(value, ensure_ascii=False)}")
    return ", ".join(details)


def _read_export(path: Path) -> list["Event"]:
    from fedcore.disk.trail import is_event

    cure = "Give a file that holds what `fedcore server log DIR --json` printed."
    try:
        events = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: cannot read this file ({error.strerror}).\n{cure}") from None
    except (ValueError, RecursionError):
        events = None
    if not (isinstance(events, list) and events and all(map(is_event, events))):
        raise InputError(f"{path}: this is not a list of events.\n{cure}")
    return events


def _when(event: "Event") -> str:
    return str(event["time"])[:19].replace("T", " ")
