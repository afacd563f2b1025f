"""What has left a client, as its audit trail has it: an event for each of the ledger's releases."""

from typing import Any

from fedcore.disk.trail import Event, Trail
from fedcore.trusted.owner.ledger import Ledger

_SHARED = ("entry", "run", "round", "query", "numbers", "cohort")


def note(trail: Trail, release: dict[str, Any], *, late: bool = False) -> None:
    """`release` is one of the ledger's. It must not be sent until this has returned."""
    trail.append("released", **{key: release[key] for key in _SHARED}, late=late or None)


def catch_up(trail: Trail, ledger: Ledger) -> None:
    """Notes a release that the ledger listed just before a crash or a full disk, so that the two agree."""
    trail.begin(late=True)
    if last := trail.latest("released") or trail.latest("trail_began"):
        entry = last.get("entry")
        for release in ledger.releases(after=entry if isinstance(entry, int) else 0):
            if release["time"] >= last["time"]:
                note(trail, release, late=True)


def disagreements(trail: Trail, ledger: Ledger) -> list[str]:
    """A sentence for each way in which the two differ. The client may be running, so the order of reading matters."""
    # The ledger's last release may be on its way into the trail.
    settled, events = ledger.releases()[:-1], trail.read()
    listed = {_identity(release) for release in ledger.releases()}
    noted = [event for event in events if event["event"] == "released"]
    known, began = {_identity(event) for event in noted}, events[0]["time"] if events else ""
    unlisted = [event for event in noted if _identity(event) not in listed]
    unnoted = [release for release in settled if release["time"] >= began and _identity(release) not in known]
    found = []
    if unlisted:
        cause = "If it is an old copy, the budget has less left than it says."
        found.append(f"The ledger lacks {len(unlisted):,} of the trail's releases, from {place(unlisted[0])}. {cause}")
    if unnoted:
        found.append(f"The trail lacks {len(unnoted):,} of the ledger's releases, from {place(unnoted[0])}.")
    return found


def place(release: Event) -> str:
    return f"round {release.get('round')} of the run {str(release.get('run'))[:8]}"


def _identity(release: Event) -> str:
    return repr([release.get(key) for key in _SHARED])
