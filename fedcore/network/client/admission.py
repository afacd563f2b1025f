"""Decides whether a client takes a job: the policy, then the ledger, then the owner, and only then the data."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

from fedcore.api import jobfile
from fedcore.api.errors import FedcoreError, InputError
from fedcore.engine.plan import Plan
from fedcore.network.client.consent import Proposal
from fedcore.network.client.home import ClientHome, Pending
from fedcore.network.client.participation import Participation, require_willing
from fedcore.network.roster import fingerprint
from fedcore.privacy.policy import Policy, Refusal
from fedcore.storage.runs import JOB
from fedcore.training import examples
from fedcore.training.worker import Worker

log = logging.getLogger("fedcore")

FREE_REFUSALS = 3
"""Each refusal about the data answers a question that the server chose, so only this many go without a person."""

_APPROVAL, _NOTES = "approval.json", "data-notes.txt"


@dataclass(frozen=True)
class Approval:
    terms: str


def admit(home: ClientHome, proposal: Proposal, ask: Callable[[Pending], None]) -> Participation | None:
    """Raises `Refusal`, or returns None while the owner has yet to answer what `ask` was given."""
    policy = require_willing(home, proposal)
    ledger, folder = home.ledger(policy), home.run_folder(proposal.run)
    try:
        ledger.check(proposal.run, proposal.spend)
    except InputError as error:
        raise Refusal("budget", str(error)) from None
    known = (folder.path / _APPROVAL).exists()
    if known and folder.read_record(_APPROVAL, Approval, "Delete it.").terms != proposal.terms:
        raise Refusal("roster", "The job or its roster has changed since this run was approved.")
    if not known and not _has_consent(home, policy, proposal, ask):
        return None

    try:
        plan = Plan(proposal.job)
    except FedcoreError as error:
        raise Refusal("cannot_run", str(error)) from None
    if plan.run_id(proposal.nonce) != proposal.run:
        raise Refusal("cannot_run", "This client reads the job differently from the server. Install matching releases.")
    worker = _load(home, policy, plan)
    ledger.admit(proposal.run, proposal.job.name, proposal.spend)
    if not known:
        folder.write(JOB, jobfile.dumps(proposal.job).encode())
        folder.write_record(_APPROVAL, Approval(proposal.terms))
        home.forget_question()
    return Participation(home, proposal, worker, policy)


def _has_consent(home: ClientHome, policy: Policy, proposal: Proposal, ask: Callable[[Pending], None]) -> bool:
    ledger, trust, name = home.ledger(policy), home.trust(), home.settings.name
    try:
        description = proposal.describe(policy, ledger.epsilon_spent(), trust, name)
    except InputError as error:
        raise Refusal("cannot_run", str(error)) from None
    answer, refusals = home.owners_answer(proposal.terms), ledger.count_refusals()
    if answer is False:
        home.forget_question()
        raise Refusal("owner", "The owner said no.")
    if answer:
        trust = replace(trust, refusals_seen=refusals)
    else:
        pending = Pending(proposal.terms, description)
        if not policy.jobs.auto_approve:
            ask(pending)
            return False
        cure = f"A person must look: run `fedcore client approve {home.path}`."
        if changed := proposal.changed_peers(trust, name):
            home.ask_owner(pending)
            raise Refusal("roster", f"The key of {', '.join(changed)} has changed. {cure}")
        if refusals - trust.refusals_seen >= FREE_REFUSALS:
            home.ask_owner(pending)
            raise Refusal("owner", f"The data has failed to fit {FREE_REFUSALS} jobs, which may be probing it. {cure}")
        log.info("%s\nApproved automatically, as the policy allows.", description)
    if any(trust.peers.get(peer) != key.hex() for peer, key in proposal.roster.items()):
        log.info("Pinned the roster %s.", fingerprint(proposal.roster))
    peers = trust.peers | {peer: key.hex() for peer, key in proposal.roster.items()}
    home.save_trust(replace(trust, peers=peers, roster=list(proposal.roster)))
    return True


def _load(home: ClientHome, policy: Policy, plan: Plan) -> Worker:
    job, name = plan.job, home.settings.name
    try:
        rows, notes = examples.load(job.app, policy.data.path)
        if len(rows) < policy.jobs.min_rows:
            raise InputError(
                f"{policy.data.path} has {len(rows)} usable rows; jobs.min_rows is {policy.jobs.min_rows}."
            )
        data = examples.split(rows, job.app.test_fraction, job.seed, name)
    except Exception as error:
        home.ledger(policy).note_refusal(job.name)
        home.forget_question()
        raise Refusal("data", f"The data does not fit it. {home.keep_private(error)}") from None
    if notes:
        # A note may quote a cell, and a log travels further than the data should.
        home.write(_NOTES, "".join(f"{note}\n" for note in notes).encode(errors="backslashreplace"))
        log.warning(
            "Reading the data left %d notes, on cells missing or changed: see %s", len(notes), home.path / _NOTES
        )
    return Worker(plan, name, data)
