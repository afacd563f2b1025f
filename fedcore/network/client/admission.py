"""Decides whether a client takes a job: the policy, then the ledger, then the owner, and only then the data."""

import logging
import shlex
from collections.abc import Callable
from dataclasses import dataclass, replace

from fedcore.api import jobfile
from fedcore.api.errors import InputError
from fedcore.api.job import held_out, loose_delta
from fedcore.engine.offers import run_id
from fedcore.engine.plan import Plan
from fedcore.network.client.consent import Proposal, cannot_run
from fedcore.network.client.home import ClientHome, Pending
from fedcore.network.client.limits import limit_threads
from fedcore.network.client.participation import Participation, misfit, require_room, require_willing
from fedcore.network.roster import fingerprint
from fedcore.privacy.disclosure import quoted
from fedcore.privacy.policy import Policy, Refusal
from fedcore.storage.files import make_folder
from fedcore.storage.homes import Home
from fedcore.storage.ledger import Ledger
from fedcore.storage.runs import JOB
from fedcore.training import examples
from fedcore.training.worker import Worker

log = logging.getLogger("fedcore")

# Whether the data fits a job answers a question that the server chose, with no noise. So without a person, only this
# many jobs are refused for the data, or are found to fit it and then release nothing.
FREE_REFUSALS, FREE_UNUSED = 3, 20

_APPROVAL, _NOTES = "approval.json", "data-notes.txt"


@dataclass(frozen=True)
class Approval:
    terms: str
    data: str
    """The path of the data that the owner's consent was for."""


def admit(home: ClientHome, proposal: Proposal, ask: Callable[[Pending], None]) -> Participation | None:
    """Raises `Refusal`, or returns None while the owner has yet to answer what `ask` was given."""
    policy = require_willing(home, proposal)
    ledger, folder = home.ledger(policy), home.run_folder(proposal.run)
    approval = Approval(proposal.terms, str(policy.data.path))
    if known := (folder.path / _APPROVAL).exists():
        earlier = folder.read_record(_APPROVAL, Approval, "Delete it, and the job is weighed again.")
        if earlier.terms != approval.terms:
            raise Refusal("roster", "The job or its roster has changed since this run was approved.")
        if earlier.data != approval.data:
            raise Refusal("withdrawn", f"The run was approved for {earlier.data}, and data.path has changed since.")
        ledger.last_round(proposal.run, "charge")  # Before `admit` could enter the run afresh, at no cost so far.
    elif not _has_consent(home, policy, proposal, ask):
        return None

    limit_threads(policy.limits)
    try:
        plan = Plan(proposal.job, for_client=True)
    except Exception as error:
        raise cannot_run(error) from None
    if run_id(proposal.text, proposal.nonce) != proposal.run:
        raise Refusal("cannot_run", "The run's id does not follow from its job.")
    worker = _load(home, policy, plan)
    # In this order: a refusal for memory also says that the data fits, so the ledger must count the job.
    _enter(ledger, folder, proposal)
    require_room(home, policy, worker)
    if not known:
        folder.write(JOB, jobfile.dumps(proposal.job).encode())
        folder.write_record(_APPROVAL, approval)
    return Participation(home, proposal, worker, policy)


def approved_data(folder: Home) -> str:
    """The path of the data for which the run in this folder was approved."""
    return folder.read_record(_APPROVAL, Approval, "Restore it from a backup.").data


def _enter(ledger: Ledger, folder: Home, proposal: Proposal) -> None:
    """The run's folder is made first, so a ledger that lists the run before then has it from some other folder."""
    is_new = not folder.path.exists()
    for path in (folder.path.parent, folder.path):
        make_folder(path)
    try:
        ledger.admit(proposal.run, proposal.job.name, proposal.spend, is_new=is_new)
    except Exception:
        if is_new:
            folder.path.rmdir()
        raise


def _has_consent(home: ClientHome, policy: Policy, proposal: Proposal, ask: Callable[[Pending], None]) -> bool:
    ledger, trust, name = home.ledger(policy), home.trust(), home.settings.name
    spent = ledger.epsilon_spent(proposal.job.privacy.unit if proposal.job.privacy else None)
    refusals, unused = ledger.count_refusals(), ledger.count_unused()
    try:
        description = proposal.describe(policy, spent, trust, name)
    except Exception as error:
        raise cannot_run(error) from None
    answer = home.owners_answer(proposal.terms)
    if answer is None:
        pending = Pending(proposal.terms, f"{description}\nThe whole job is in {home.offer_path}")
        if not policy.jobs.auto_approve:
            ask(pending)
            return False
        if doubt := _doubt(
            proposal.changed_peers(trust, name), refusals - trust.refusals_seen, unused - trust.unused_seen
        ):
            # Whoever is asked must learn why, wherever they answer.
            home.ask_owner(replace(pending, description=f"{pending.description}\n\n{doubt.detail}"), proposal.job)
            cure = f"A person must look: run `fedcore client approve {shlex.quote(str(home.path))}`."
            raise Refusal(doubt.code, f"{doubt.detail} {cure}")
        log.info("%s\nApproved automatically, as the policy allows.", description)
    # Forget first: a crash may mean asking again, but one answer can never serve two runs.
    home.forget_question()
    if answer is False:
        raise Refusal("owner", "The owner said no.")
    if answer:
        trust = replace(trust, refusals_seen=refusals, unused_seen=unused)
    if proposal.job.cohort.open:
        home.save_trust(trust)
        return True
    if any(trust.peers.get(peer) != key.hex() for peer, key in proposal.roster.items()):
        log.info("Pinned the roster %s.", fingerprint(proposal.roster))
    peers = trust.peers | {peer: key.hex() for peer, key in proposal.roster.items()}
    home.save_trust(replace(trust, peers=peers, roster=list(proposal.roster)))
    return True


def _doubt(changed: list[str], refusals: int, unused: int) -> Refusal | None:
    """Why a job that fits the policy cannot be approved automatically, if so."""
    if changed:
        return Refusal("roster", f"The key of {quoted(*changed)} has changed.")
    if refusals >= FREE_REFUSALS:
        return Refusal("owner", f"The data has failed to fit {refusals} jobs, which may be probing it.")
    if unused >= FREE_UNUSED:
        return Refusal("owner", f"The server has dropped {unused} jobs that the data fitted, which may be probing it.")
    return None


def _load(home: ClientHome, policy: Policy, plan: Plan) -> Worker:
    job, name = plan.job, home.settings.name
    try:
        rows, notes = examples.load(job.app, policy.data.path)
        if len(rows) < policy.jobs.min_rows and not rows.opaque:
            raise InputError(
                f"{policy.data.path} has {len(rows)} usable rows; jobs.min_rows is {policy.jobs.min_rows}."
            )
        if job.privacy and job.privacy.unit == "record" and (problem := loose_delta(job, rows.unit_count)):
            raise InputError(problem)
        data = examples.split(rows, held_out(job), job.seed, name)
    except Exception as error:
        raise misfit(home, policy, job, error) from None
    if notes:
        # A note may quote a cell, and a log travels further than the data should.
        home.write(_NOTES, "".join(f"{note}\n" for note in notes).encode(errors="backslashreplace"))
        log.warning("Reading the data left notes, on cells missing or changed: see %s", home.path / _NOTES)
    return Worker(plan, name, data, policy.jobs.min_rows, memory=policy.limits.memory)
