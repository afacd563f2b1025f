"""A client's part in one run: drives its engine, and stores what the engine asks before anything leaves."""

import logging
import os
from collections.abc import Iterator
from dataclasses import replace

import torch

from fedcore.api.errors import InputError
from fedcore.api.job import Job
from fedcore.disk import checkpoint
from fedcore.disk.homes import Home
from fedcore.trusted import messages as m
from fedcore.trusted.client.effects import Answer, Charge, ClientEffect, KeepModel, Notice, Release, SaveClient, Work
from fedcore.trusted.client.machine import Client
from fedcore.trusted.client.state import ClientState
from fedcore.trusted.disclosure import quoted
from fedcore.trusted.owner import last_model, releases, statistics
from fedcore.trusted.owner.consent import Proposal, cannot_run
from fedcore.trusted.owner.home import Approval, ClientHome, Trust
from fedcore.trusted.owner.objections import objections
from fedcore.trusted.owner.peers import Peers
from fedcore.trusted.owner.policy import Limits, Policy, Refusal
from fedcore.trusted.owner.reading import Reader, count_rows
from fedcore.trusted.owner.upgrade import as_approved
from fedcore.trusted.work.memory_estimate import InsufficientMemory
from fedcore.trusted.work.worker import Worker

log = logging.getLogger("fedcore")

STATE = "state"


def require_willing(home: ClientHome, proposal: Proposal, approval: Approval | None) -> Policy:
    """The policy as it stands. Raises `Refusal` if it, its budget or the owner is now against the run."""
    _require_present(home, proposal)
    folder = home.run_folder(proposal.run)
    policy = policy_for(home, folder, proposal.job, approval)
    try:
        found, spend = list(objections(policy, proposal.job)), proposal.spend
    except InputError as error:
        raise cannot_run(error) from None
    if found:
        raise Refusal(found[0].code, " ".join(refusal.detail for refusal in found))
    if approval and not approval.under_schema and not _is_latest(home, policy, folder):
        raise Refusal("finished", "This run would read the data with no schema, and a later run has taken its place.")
    if approval and (objection := objection_to_peers(policy, proposal, home.trust(), home.settings.name)):
        raise objection
    home.ledger(policy).check(proposal.run, spend)
    return policy


def objection_to_peers(policy: Policy, proposal: Proposal, trust: Trust, name: str) -> Refusal | None:
    """Why the client may not rely on this roster, if so. Invented peers would add no noise, and hide no sum."""
    privacy = proposal.job.privacy
    if policy.jobs.trust_roster or not (peers := proposal.unconfirmed_peers(trust, name)):
        return None
    if privacy and privacy.noise == "distributed":
        return Refusal("unconfirmed", f"Its noise is shared with peers whom nobody has confirmed: {quoted(*peers)}.")
    if statistics.applies(policy, proposal.job):
        return Refusal("unconfirmed", f"Its sums are masked with peers whom nobody has confirmed: {quoted(*peers)}.")
    return None


def policy_for(home: ClientHome, folder: Home, job: Job, approval: Approval | None) -> Policy:
    """The run that a client was in when it was upgraded keeps the defaults that it was approved under."""
    policy = home.policy()
    if approval is None or approval.under_schema or not _is_latest(home, policy, folder):
        return policy
    return as_approved(policy, job.privacy.unit if job.privacy else "record")


def _is_latest(home: ClientHome, policy: Policy, folder: Home) -> bool:
    latest = home.ledger(policy).latest_run()
    return latest is not None and home.run_folder(latest).path == folder.path


def limit_threads(limits: Limits) -> None:
    if limits.threads and torch.get_num_threads() > limits.threads:
        torch.set_num_threads(limits.threads)


def under_policy(worker: Worker, policy: Policy) -> Worker:
    min_patients = policy.statistics.min_patients if statistics.applies(policy, worker.workspace.job) else 0
    return replace(worker, min_rows=policy.jobs.min_rows, min_patients=min_patients, memory=policy.limits.memory)


def require_memory(worker: Worker) -> None:
    try:
        worker.require_memory()
    except InsufficientMemory as error:
        raise Refusal("memory", f"{error}\nThis client's own limit is limits.memory, in its policy.") from None
    except Exception as error:
        raise cannot_run(error) from None


def require_same_data(reader: Reader, approval: Approval) -> None:
    """A run's test split and its noisy count are of the data that it began with."""
    if reader.digest() != approval.contents:
        raise Refusal("changed", f"{reader.path} or the schema has changed since this run was approved.")


def _require_present(home: ClientHome, proposal: Proposal) -> None:
    if home.has_withdrawn(proposal.run):
        raise Refusal("withdrawn", "The owner withdrew this client from the run.")
    # Otherwise a server could call a run complete, which takes it out of the owner's sight, and then go on with it.
    if home.has_completed(proposal.run):
        raise Refusal("finished", "The server has already sent this run's final model.")


class Participation:
    def __init__(
        self, home: ClientHome, proposal: Proposal, worker: Worker, policy: Policy, reader: Reader, approval: Approval
    ) -> None:
        self._reader, self._approval = reader, approval
        self.proposal, self.limits, self.peers = proposal, policy.limits, Peers(home, proposal)
        self._home, self._worker, self._data = home, worker, policy.data
        self._ledger = home.ledger(policy)
        releases.catch_up(home.trail, self._ledger)
        self._path = home.run_folder(proposal.run).path / STATE
        state, held = self._restore(), last_model.read(self._path.parent, worker.workspace)
        self._client = Client(
            worker.workspace.contract,
            proposal.run,
            worker.name,
            home.identity(),
            self.peers.roster,
            os.urandom,
            state,
            held,
        )

    def answer(self, request: m.Request) -> Iterator[m.Reply]:
        """Raises `Refusal` if the client has to leave the run."""
        yield from self._carry_out(self._client.receive(request))

    def close(self) -> None:
        self._ledger.close(self.proposal.run)
        last_model.forget(self._path.parent)

    def review(self) -> None:
        """Raises `Refusal` if the policy, as it now stands, is against the run, or if the data has changed."""
        policy, data = require_willing(self._home, self.proposal, self._approval), self._worker.data
        if policy.data != self._data:
            raise Refusal("withdrawn", "The policy's [data] has changed since the client joined the run.")
        require_same_data(self._reader, self._approval)
        limit_threads(policy.limits)
        self._reader.require_rules(policy, data)
        self._worker = under_policy(self._worker, policy)
        if policy.limits.memory != self.limits.memory:
            require_memory(self._worker)
        self.limits = policy.limits
        if not (self.proposal.job.privacy or data.train.opaque) and count_rows(data) < policy.jobs.min_rows:
            raise Refusal("withdrawn", "The data has fewer usable rows than jobs.min_rows now asks for.")
        self._ledger = self._home.ledger(policy)

    def _restore(self) -> ClientState:
        """Refuses a state that disagrees with the ledger: it would forget which sums have had their one look."""
        charged, released = (self._ledger.last_round(self.proposal.run, entry) for entry in ("charge", "release"))
        if not self._path.exists():
            if max(charged, released) >= 0:
                raise Refusal("lost_state", f"{self._path} is missing, so this client sits out the rest of the run.")
            checkpoint.write(self._path, ClientState(), mode=0o600)
        try:
            state = checkpoint.read(self._path, ClientState, "This client sits out the rest of the run.")
        except InputError as error:
            raise Refusal("lost_state", str(error)) from None
        if state.round < released:
            raise Refusal("lost_state", f"{self._path} is an old copy, so this client sits out the rest of the run.")
        if self.proposal.job.privacy and charged < state.round:
            cure = "Restore a later one, or lower budget.epsilon by what this one lacks."
            raise Refusal("lost_state", f"{self._data.ledger} is an old copy: it lacks charges for this run. {cure}")
        return state

    def _carry_out(self, effects: list[ClientEffect]) -> Iterator[m.Reply]:
        run = self.proposal.run
        for effect in effects:
            match effect:
                case Work():
                    self.review()
                    if self._worker.workspace.contract.clauses[effect.query].is_step:
                        log.info("Round %d of %d.", effect.round, self.proposal.job.rounds)
                    outcome = self._worker.perform(effect, os.urandom, self._complain)
                    yield from self._carry_out(self._client.finish(outcome))
                case Charge():
                    self._ledger.charge(run, effect)
                case Release():
                    self.review()
                    releases.note(self._home.trail, self._ledger.release(run, effect))
                case SaveClient():
                    checkpoint.write(self._path, effect.state, mode=0o600)
                case KeepModel():
                    last_model.write(self._path.parent, effect.version)
                case Notice():
                    log.warning("%s", effect.text)
                case Answer():
                    _require_present(self._home, self.proposal)
                    yield effect.reply

    def _complain(self, error: Exception) -> None:
        privacy = self.proposal.job.privacy
        what = "Sending zeros in place of a result" if privacy and privacy.unit == "client" else "Sitting this out"
        log.warning("%s. %s", what, self._home.keep_private(error))
