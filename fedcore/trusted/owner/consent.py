"""A job on offer: what a client makes of it before it looks at anything of its own."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol, Self

from pydantic import ValidationError

from fedcore.api import jobfile
from fedcore.api.comparison import differences
from fedcore.api.job import Job
from fedcore.disk.homes import JOB, Home
from fedcore.trusted import protection
from fedcore.trusted.offers import as_read
from fedcore.trusted.owner.home import Trust
from fedcore.trusted.owner.policy import Refusal
from fedcore.trusted.privacy.budget import Budget
from fedcore.trusted.privacy.composition import Spend
from fedcore.trusted.secagg.keys import digest
from fedcore.trusted.secagg.roster import is_name

_MOST_LINES, _LONGEST_LINE = 10, 300


def set_off(problem: object) -> str:
    """The problem may quote the server, so it is set off and cut short: it must not pass for lines of the log."""
    lines = str(problem).splitlines()[:_MOST_LINES]
    shown = ("".join(c if c.isprintable() else repr(c)[1:-1] for c in line[:_LONGEST_LINE]) for line in lines)
    return "".join(f"\n  | {' '.join(line.split())}" for line in shown)


def cannot_run(problem: object) -> Refusal:
    return Refusal("cannot_run", f"It cannot run here:{set_off(problem)}")


def job_in(folder: Home) -> Job:
    """It is still a server's job, so it may no more name a file or start a download than when it was offered."""
    path = folder.path / JOB
    return as_read(jobfile.parse(jobfile.read_text(path), str(path)))


def require_well_formed(roster: dict[str, bytes]) -> None:
    if not all(map(is_name, roster)) or len({key for key in roster.values() if len(key) == 32}) < len(roster):
        raise Refusal("roster", "The roster has a malformed name or key, or one key twice.")


class Offer(Protocol):
    """As it came from the server, unchecked."""

    job: str
    run: bytes
    nonce: bytes
    queued: bool

    @property
    def roster(self) -> Mapping[str, bytes]: ...


@dataclass(frozen=True)
class Proposal:
    job: Job
    text: str
    """The job as the server wrote it."""
    run: bytes
    nonce: bytes
    roster: dict[str, bytes]
    """Of an open run, it has this client alone."""
    queued: bool = False
    """Whether other offers stand beside it."""

    @classmethod
    def read(cls, offer: Offer, name: str, identity: bytes) -> Self:
        """Raises `Refusal`. Nothing that the job names is loaded unless it is an installed entry point."""
        if len(offer.run) != 32:
            raise Refusal("cannot_run", "The run's id is malformed.")
        roster = dict(sorted(offer.roster.items()))
        if roster.get(name) != identity:
            raise Refusal("roster", "The roster does not list this client with its own key.")
        require_well_formed(roster)
        try:
            table = jobfile.parse(offer.job, "The job")
            jobfile.require_format(Job, table, "The job")
            table.pop("simulation", None)
            job = as_read(table)
            misread = next(differences(table, job), None)
        except ValidationError as error:
            raise cannot_run(jobfile.explain(error, "The job")) from None
        except Exception as error:  # A plugin's validators may raise anything, and no offer may stop the client.
            raise cannot_run(error) from None
        if misread:
            raise cannot_run(f"This client reads {misread.key} differently from the server. Install matching releases.")
        if job.cohort.open and len(roster) > 1:
            raise Refusal("roster", "The job is open, and yet it comes with a roster.")
        return cls(job, offer.job, offer.run, offer.nonce, roster, offer.queued)

    @property
    def terms(self) -> str:
        """A hash of the job and the roster."""
        return digest("terms", self.text, sorted(self.roster.items())).hex()

    @property
    def question(self) -> str:
        """What an owner's answer is tied to. It holds the run, so a yes that comes too late is spent on no other."""
        return digest("question", self.terms, self.run).hex()

    @property
    def spend(self) -> Spend | None:
        """The cost of the whole job. Central noise earns no credit: the client cannot see it added."""
        if (privacy := self.job.privacy) is None or privacy.noise == "central":
            return None
        budget = Budget.divide(privacy, {})
        return Spend(
            budget.whole, budget.order, budget.delta, budget.whole, privacy.unit, protection.assumption(self.job)
        )

    def changed_peers(self, trust: Trust, own_name: str) -> list[str]:
        others = (name for name in self.roster if name != own_name and name in trust.peers)
        return [name for name in others if trust.peers[name] != self.roster[name].hex()]

    def returned_peers(self, trust: Trust) -> list[str]:
        """Those who were off the last roster, and have their old key: a restored server forgets whom it revoked."""
        last = set(trust.roster)
        return [name for name, key in self.roster.items() if name not in last and trust.peers.get(name) == key.hex()]

    def unconfirmed_peers(self, trust: Trust, own_name: str) -> list[str]:
        confirmed = {own_name, *trust.confirmed} - {*self.changed_peers(trust, own_name)}
        return [name for name in self.roster if name not in confirmed]
