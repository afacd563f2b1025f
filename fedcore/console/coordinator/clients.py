"""The clients and their health; inviting and revoking them."""

import shlex
from dataclasses import dataclass
from datetime import timedelta

from fedcore.api.errors import InputError
from fedcore.console.coordinator import trail
from fedcore.console.coordinator.lists import paged
from fedcore.console.web import Done, NotFound, Page, Visit
from fedcore.disk.trail import Event, stamp
from fedcore.network.server.health import Health, health
from fedcore.network.server.home import ServerHome
from fedcore.storage.registry import Places
from fedcore.trusted.secagg.roster import NAME_RULE, is_name

_VALID_FOR = timedelta(days=7)


@dataclass(frozen=True)
class Standing:
    name: str
    health: Health | None
    """None until it has enrolled."""
    invitation: Places | None
    """One that can still be used."""

    @property
    def is_member(self) -> bool:
        return self.health is not None and not self.health.revoked


def show_all(home: ServerHome, visit: Visit) -> Page:
    standings = list(_standings(home).values())
    members = [each.health for each in standings if each.health and each.is_member]
    values = {"members": len(members), "connected": sum(each.connected for each in members), "rule": NAME_RULE}
    return Page("coordinator/clients.html", values | {"page": paged(standings, visit)}, live=True)


def show_one(home: ServerHome, visit: Visit) -> Page:
    # The history comes first, so that a change between the two readings makes the page stale.
    history = _history(home, visit.path["name"])
    values = {"client": _find(home, visit.path["name"]), "seen": _last_change(history)}
    return Page("coordinator/client.html", values | {"page": paged(trail.rows(history), visit)})


def invite(home: ServerHome, visit: Visit) -> Page:
    if not is_name(name := visit.form.get("name", "").strip()):
        raise InputError(f'"{name[:80]}" cannot be a client\'s name.\n{NAME_RULE}')
    if known := _standings(home).get(name):
        cure = "To give it a new invitation, choose it from the list of clients. For another site, use another name."
        raise InputError(f"{name} {'has joined' if known.health else 'is invited'} already.\n{cure}")
    return _invitation(home, name)


def invite_again(home: ServerHome, visit: Visit) -> Page:
    client = _as_it_was_shown(home, visit)
    if client.invitation and client.invitation.uses > 1:
        raise InputError(f"{client.name} is an invitation for many.\nRenew it with `fedcore server invite --uses`.")
    return _invitation(home, client.name)


def revoke(home: ServerHome, visit: Visit) -> Done:
    client = _as_it_was_shown(home, visit)
    home.revoke(client.name, by=trail.actor())
    done = f"{client.name} is revoked." if client.is_member else f"The invitation for {client.name} is void."
    return Done("/clients", done)


def _invitation(home: ServerHome, name: str) -> Page:
    invitation = home.invite(name, _VALID_FOR, by=trail.actor())
    values = {"name": name, "token": invitation.to_token(), "expires": stamp(invitation.expires)}
    return Page("coordinator/invitation.html", values | {"folder": shlex.quote(name)})


def _standings(home: ServerHome) -> dict[str, Standing]:
    invited, members = home.registry.invited(), {each.name: each for each in health(home)}
    return {name: Standing(name, members.get(name), invited.get(name)) for name in sorted({*invited, *members})}


def _find(home: ServerHome, name: str) -> Standing:
    if found := _standings(home).get(name):
        return found
    raise NotFound(f'No client is called "{name[:80]}".\nIts invitation may have expired, or been made void.')


def _as_it_was_shown(home: ServerHome, visit: Visit) -> Standing:
    """A stale page must not void a colleague's new invitation, or let back in a client that one has revoked."""
    name = visit.path["name"]
    if visit.form.get("seen") != _last_change(_history(home, name)):
        raise InputError(f"{name[:80]} was invited or revoked after you opened its page.\nLook at it again first.")
    return _find(home, name)


def _history(home: ServerHome, name: str) -> list[Event]:
    return [event for event in home.trail.read() if event.get("client") == name]


def _last_change(history: list[Event]) -> str:
    return next((str(each.get("hash")) for each in reversed(history) if each["event"] in ("invited", "revoked")), "")
