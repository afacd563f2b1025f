"""Before the first round: waits for the clients, offers them the job, and calls it off if too few accept."""

import logging
import math
from collections.abc import Collection

from fedcore.api.errors import InputError, RunError
from fedcore.api.job import needless_noise
from fedcore.network import wire_pb2 as wire
from fedcore.network.server.connections import ConnectionRegistry
from fedcore.network.server.rounds import Checkpoint
from fedcore.server.cohorts import GRACE_SECONDS
from fedcore.trusted.contract import Contract
from fedcore.trusted.secagg.roster import LARGEST_ROSTER, fingerprint

log = logging.getLogger("fedcore")

_NAMED = 20


def some_of(names: Collection[str]) -> str:
    """A list that stays readable for a fleet."""
    return ", ".join(sorted(names)[:_NAMED]) + f" and {len(names) - _NAMED:,} more" * (len(names) > _NAMED)


def draw_up(connections: ConnectionRegistry, contract: Contract) -> dict[str, bytes]:
    """Waits for the invited clients. The roster is all who have enrolled by then."""

    def enrolled() -> dict[str, bytes]:
        return {name: member.identity for name, member in connections.members.items() if not member.revoked}

    def absent() -> list[str]:
        fleets = {name: places.uses - places.used for name, places in connections.invited.items() if places.uses > 1}
        expected = {*enrolled(), *(connections.invited.keys() - fleets.keys())}
        return [
            *expected - connections.connected,
            *(f'{left:,} more to join as "{name}"' for name, left in fleets.items()),
        ]

    timeout = contract.job.cohort.timeout
    log.info("Waiting up to %g s for %s.", timeout, some_of(absent()) or "clients to be invited")
    if any(places.uses > 1 for places in connections.invited.values()):
        log.warning(
            "The run is closed, so it waits for every place of a many-use invitation. To start sooner, set "
            "cohort.open = true, or void the invitation with `fedcore server revoke`."
        )
    connections.wait(lambda: not absent() and len(connections.connected) >= contract.smallest, timeout)
    if len(connections.connected) < contract.smallest:
        missing = f" Not connected: {some_of(absent())}." if absent() else ""
        raise RunError(
            f"The run cannot start: {len(connections.connected)} clients connected in {timeout:g} s, and it needs "
            f"{contract.smallest}.{missing}\nInvite or start more clients, or raise cohort.timeout."
        )
    return enrolled()


def gather(connections: ConnectionRegistry, contract: Contract, saved: Checkpoint) -> list[str]:
    """Offers the job, and returns those who accept it."""
    terms, timeout = saved.terms, contract.job.cohort.timeout
    asked = saved.clients or sorted(terms.roster)
    connections.offer(wire.Offer(run=terms.run, nonce=terms.nonce, job=terms.job, roster=terms.roster))
    log.info("Offering the job to %d clients. The roster's fingerprint is %s.", len(asked), fingerprint(terms.roster))

    def accepted() -> list[str]:
        return [name for name in asked if name in connections.ready and not connections.is_out(name)]

    def settled() -> bool:
        unheard = [name for name in asked if name not in connections.ready and not connections.is_out(name)]
        if any(name in connections.connected or connections.away_for(name) < GRACE_SECONDS for name in unheard):
            return False
        return not len(accepted()) < contract.smallest <= len(accepted()) + len(unheard)

    connections.wait(settled, timeout)
    if len(accepted()) >= contract.smallest:
        return accepted()
    raise _call_off(connections, terms.run, asked, accepted(), contract.smallest)


def gather_openly(connections: ConnectionRegistry, contract: Contract, saved: Checkpoint) -> None:
    """Offers the job to all who connect from now on, and waits until enough have accepted it."""
    terms, job = saved.terms, contract.job
    needed = contract.fewest_to_train
    places = LARGEST_ROSTER
    if job.privacy and job.privacy.unit == "client":
        places = min(places, math.ceil(1 / job.privacy.delta) - 1)
    connections.offer(wire.Offer(run=terms.run, nonce=terms.nonce, job=terms.job, roster=terms.roster), places)
    if advice := needless_noise(job):
        log.warning("%s", advice)
    log.info("The run is open. Waiting up to %g s for %d clients to accept the job.", job.cohort.timeout, needed)

    def accepted() -> list[str]:
        return [name for name in connections.ready if not connections.is_out(name)]

    def is_hopeless() -> bool:
        return (
            bool(connections.refused)
            and not connections.invited
            and sum(not connections.is_out(n) for n in connections.members) < needed
        )

    connections.wait(lambda: len(accepted()) >= needed or is_hopeless(), job.cohort.timeout)
    if len(accepted()) < needed:
        raise _call_off(
            connections,
            terms.run,
            {*connections.connected, *connections.refused, *connections.roster},
            accepted(),
            needed,
        )
    # Those who are still reading their data get a moment, and so do those who alone can open a saved sum.
    awaited = connections.connected | set(
        saved.server.progress.masked.confirmations if saved.server.progress.masked else ()
    )

    def has_answered(name: str) -> bool:
        return name in connections.ready or name in connections.undecided or connections.is_out(name)

    connections.wait(lambda: all(map(has_answered, awaited)), min(GRACE_SECONDS, job.cohort.timeout))


def _call_off(
    connections: ConnectionRegistry, run: bytes, asked: Collection[str], accepted: list[str], needed: int
) -> Exception:
    lines = [f"The run cannot start: {len(accepted)} clients accepted the job, and it needs {needed}."]
    reasons: dict[str, list[str]] = {}
    for name in sorted(set(asked) - set(accepted)):
        reasons.setdefault(_why_not(connections, name), []).append(name)
    for reason, names in reasons.items():
        lines += [f"  {name} {reason}." for name in names[:_NAMED]]
        if len(names) > _NAMED:
            lines.append(f"  The same goes for {len(names) - _NAMED:,} more.")
    connections.end(run, set(asked), "Too few clients accepted the job.")
    if connections.refused:
        return InputError("\n".join([*lines, "Change the job, or ask those clients' owners."]))
    return RunError("\n".join([*lines, "Start the run again when they are ready, or raise cohort.timeout."]))


def _why_not(connections: ConnectionRegistry, name: str) -> str:
    if name in connections.refused:
        return f"refused: {connections.refused[name]}"
    if connections.is_out(name):
        return "has been revoked, or has a new identity"
    return "has not approved it yet" if name in connections.undecided else "did not answer"
