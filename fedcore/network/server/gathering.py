"""Before the first round: waits for the clients, offers them the job, and calls it off if too few accept."""

import logging
import math
from collections.abc import Collection

from fedcore.api.errors import InputError, RunError
from fedcore.api.job import needless_noise
from fedcore.engine.cohorts import GRACE_SECONDS
from fedcore.engine.plan import Plan
from fedcore.network import wire_pb2 as wire
from fedcore.network.roster import LARGEST_ROSTER, fingerprint
from fedcore.network.server.lobby import Lobby
from fedcore.network.server.rounds import Checkpoint

log = logging.getLogger("fedcore")

_NAMED = 20


def some_of(names: Collection[str]) -> str:
    """A list that stays readable for a fleet."""
    return ", ".join(sorted(names)[:_NAMED]) + f" and {len(names) - _NAMED:,} more" * (len(names) > _NAMED)


def draw_up(lobby: Lobby, plan: Plan) -> dict[str, bytes]:
    """Waits for the invited clients. The roster is all who have enrolled by then."""

    def enrolled() -> dict[str, bytes]:
        return {name: member.identity for name, member in lobby.members.items() if not member.revoked}

    def absent() -> list[str]:
        fleets = {name: places.uses - places.used for name, places in lobby.invited.items() if places.uses > 1}
        expected = {*enrolled(), *(lobby.invited.keys() - fleets.keys())}
        return [*expected - lobby.connected, *(f'{left:,} more to join as "{name}"' for name, left in fleets.items())]

    timeout = plan.job.cohort.timeout
    log.info("Waiting up to %g s for %s.", timeout, some_of(absent()) or "clients to be invited")
    if any(places.uses > 1 for places in lobby.invited.values()):
        log.warning(
            "The run is closed, so it waits for every place of a many-use invitation. To start sooner, set "
            "cohort.open = true, or void the invitation with `fedcore server revoke`."
        )
    lobby.wait(lambda: not absent() and len(lobby.connected) >= plan.smallest, timeout)
    if len(lobby.connected) < plan.smallest:
        missing = f" Not connected: {some_of(absent())}." if absent() else ""
        raise RunError(
            f"The run cannot start: {len(lobby.connected)} clients connected in {timeout:g} s, and it needs "
            f"{plan.smallest}.{missing}\nInvite or start more clients, or raise cohort.timeout."
        )
    return enrolled()


def gather(lobby: Lobby, plan: Plan, saved: Checkpoint) -> list[str]:
    """Offers the job, and returns those who accept it."""
    terms, timeout = saved.terms, plan.job.cohort.timeout
    asked = saved.clients or sorted(terms.roster)
    lobby.offer(wire.Offer(run=terms.run, nonce=terms.nonce, job=terms.job, roster=terms.roster))
    log.info("Offering the job to %d clients. The roster's fingerprint is %s.", len(asked), fingerprint(terms.roster))

    def accepted() -> list[str]:
        return [name for name in asked if name in lobby.ready and not lobby.is_out(name)]

    def settled() -> bool:
        unheard = [name for name in asked if name not in lobby.ready and not lobby.is_out(name)]
        if any(name in lobby.connected or lobby.away_for(name) < GRACE_SECONDS for name in unheard):
            return False
        return not len(accepted()) < plan.smallest <= len(accepted()) + len(unheard)

    lobby.wait(settled, timeout)
    if len(accepted()) >= plan.smallest:
        return accepted()
    raise _call_off(lobby, terms.run, asked, accepted(), plan.smallest)


def gather_openly(lobby: Lobby, plan: Plan, saved: Checkpoint) -> None:
    """Offers the job to all who connect from now on, and waits until enough have accepted it."""
    terms, job = saved.terms, plan.job
    needed = plan.fewest_to_start
    places = LARGEST_ROSTER
    if job.privacy and job.privacy.unit == "client":
        places = min(places, math.ceil(1 / job.privacy.delta) - 1)
    lobby.offer(wire.Offer(run=terms.run, nonce=terms.nonce, job=terms.job, roster=terms.roster), places)
    if advice := needless_noise(job):
        log.warning("%s", advice)
    log.info("The run is open. Waiting up to %g s for %d clients to accept the job.", job.cohort.timeout, needed)

    def accepted() -> list[str]:
        return [name for name in lobby.ready if not lobby.is_out(name)]

    def is_hopeless() -> bool:
        return bool(lobby.refused) and not lobby.invited and sum(not lobby.is_out(n) for n in lobby.members) < needed

    lobby.wait(lambda: len(accepted()) >= needed or is_hopeless(), job.cohort.timeout)
    if len(accepted()) < needed:
        raise _call_off(lobby, terms.run, {*lobby.connected, *lobby.refused, *lobby.roster}, accepted(), needed)
    # Those who are still reading their data get a moment, and so do those who alone can open a saved sum.
    awaited = lobby.connected | set(saved.server.masked.confirmations if saved.server.masked else ())

    def has_answered(name: str) -> bool:
        return name in lobby.ready or name in lobby.undecided or lobby.is_out(name)

    lobby.wait(lambda: all(map(has_answered, awaited)), min(GRACE_SECONDS, job.cohort.timeout))


def _call_off(lobby: Lobby, run: bytes, asked: Collection[str], accepted: list[str], needed: int) -> Exception:
    lines = [f"The run cannot start: {len(accepted)} clients accepted the job, and it needs {needed}."]
    reasons: dict[str, list[str]] = {}
    for name in sorted(set(asked) - set(accepted)):
        reasons.setdefault(_why_not(lobby, name), []).append(name)
    for reason, names in reasons.items():
        lines += [f"  {name} {reason}." for name in names[:_NAMED]]
        if len(names) > _NAMED:
            lines.append(f"  The same goes for {len(names) - _NAMED:,} more.")
    lobby.end(run, set(asked), "Too few clients accepted the job.")
    if lobby.refused:
        return InputError("\n".join([*lines, "Change the job, or ask those clients' owners."]))
    return RunError("\n".join([*lines, "Start the run again when they are ready, or raise cohort.timeout."]))


def _why_not(lobby: Lobby, name: str) -> str:
    if name in lobby.refused:
        return f"refused: {lobby.refused[name]}"
    if lobby.is_out(name):
        return "has been revoked, or has a new identity"
    return "has not approved it yet" if name in lobby.undecided else "did not answer"
