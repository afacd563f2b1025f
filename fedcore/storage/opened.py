"""The sums that a server has opened, as its audit trail has them."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby

from fedcore.disk.trail import Event, Trail
from fedcore.server.effects import SumOpened

_NUMBERED = re.compile(r"(.+-)([1-9][0-9]{0,8})")
_GROUP = re.compile(r"(.+-)\[([0-9]{1,9}(?:[-,][0-9]{1,9})*)\]")


def note(trail: Trail, opened: SumOpened) -> None:
    tag, stale = opened.tag, defaultdict(list)
    for name, round in opened.contributors.items():
        if round != tag.round:
            stale[round].append(name)
    trail.append(
        "opened",
        run=tag.run,
        round=tag.round,
        query=tag.sum,
        attempt=tag.attempt,
        cohort=opened.members,
        contributors=compact(opened.contributors),
        stale={round: compact(names) for round, names in sorted(stale.items())} or None,
    )


def compact(names: Iterable[str]) -> list[str]:
    """Those who joined with one invitation share an item, as in "phone-[1-40,42]". No name can hold a bracket."""
    items, fleets = [], defaultdict(list)
    for name in names:
        if match := _NUMBERED.fullmatch(name):
            fleets[match[1]].append(int(match[2]))
        else:
            items.append(name)
    for stem, numbers in fleets.items():
        items.append(f"{stem}[{','.join(_ranges(numbers))}]" if len(numbers) > 1 else f"{stem}{numbers[0]}")
    return sorted(items)


def is_among(name: str, items: object) -> bool:
    """`items` are from `compact`."""
    numbered = _NUMBERED.fullmatch(name)
    for item in items if isinstance(items, list) else ():
        if item == name:
            return True
        if numbered and (group := _GROUP.fullmatch(str(item))) and group[1] == numbered[1]:
            ranges = (each.split("-") for each in group[2].split(","))
            if any(int(ends[0]) <= int(numbered[2]) <= int(ends[-1]) for ends in ranges):
                return True
    return False


def unmatched(server: list[Event], client: list[Event], name: str) -> list[Event]:
    """The sums that the server says hold a part of this client's, and for which the client's trail has no release.

    The reverse proves nothing: an upload may be lost, or its sum never opened.
    """
    released = Counter(_sum_of(event) for event in client if event["event"] == "released")
    began = client[0]["time"] if client and client[0].get("late") else ""
    # By attempt, as a server that restarts may open one sum twice.
    sums = {
        (repr(event.get("attempt")), _sum_of(event)): event
        for event in server
        if event["event"] == "opened" and event["time"] >= began and is_among(name, event.get("contributors"))
    }
    found = []
    for event in sums.values():
        stale = event["stale"] if isinstance(event.get("stale"), dict) else {}
        earlier = next(({"round": round} for round, names in stale.items() if is_among(name, names)), {})
        released[key := _sum_of(event | earlier)] -= 1
        if released[key] < 0:
            found.append(event)
    return found


def _sum_of(event: Event) -> tuple[str, ...]:
    return tuple(str(event.get(key)) for key in ("run", "round", "query"))


def _ranges(numbers: list[int]) -> Iterator[str]:
    for _, pairs in groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0]):
        first, *rest = (number for _, number in pairs)
        yield f"{first}-{rest[-1]}" if rest else str(first)
