"""`fedcore client run`: stays connected, weighs each job on offer, and keeps the models that come of them."""

import logging
import shlex
import time
from collections.abc import Callable
from dataclasses import dataclass

from fedcore.api.errors import FedcoreError, InputError, RunError
from fedcore.codecs.codec import Malformed
from fedcore.disk.homes import JOB
from fedcore.network import channels, frames
from fedcore.network import wire_pb2 as wire
from fedcore.network.client import limits, link, results
from fedcore.network.client.inbox import Incoming
from fedcore.tls import certificates
from fedcore.trusted import messages as m
from fedcore.trusted.disclosure import quoted
from fedcore.trusted.owner import last_model
from fedcore.trusted.owner.admission import admit
from fedcore.trusted.owner.consent import Proposal
from fedcore.trusted.owner.home import CERTIFICATE, SCHEMA, ClientHome, OwnersAnswer, Pending
from fedcore.trusted.owner.participation import Participation
from fedcore.trusted.owner.policy import Refusal
from fedcore.trusted.owner.upgrade import upgrade

log = logging.getLogger("fedcore")

_TICK = 0.25
_RENEWAL_CHECK_SECONDS = 86_400

Prompt = Callable[[str], bool]
"""Shows a person a job's description, and returns their answer."""


@dataclass
class _JobOver(Exception):
    error: FedcoreError | None


class Service:
    def __init__(self, home: ClientHome, once: bool, prompt: Prompt | None) -> None:
        self._home, self._once, self._prompt = home, once, prompt
        self._public_key = home.identity().public_key().public_bytes_raw()
        self._link: link.Link
        self._part: Participation | None = None
        self._awaiting: Proposal | None = None
        """A job that the owner's answer could still let in."""
        self._shown: Proposal | None = None
        self._welcomed = False

    def run(self) -> None:
        """Returns only with `once`: when a job has completed. A refused or failed one then raises."""
        home = self._home
        with home.running("client"):
            upgrade(home)
            _log_terms(home)
            pauses, problem = link.pauses(), ""
            while True:
                self._welcomed = False
                try:
                    self._connect()
                except _JobOver as over:
                    if over.error:
                        raise over.error from None
                    return
                except link.Unreachable as error:
                    if self._welcomed:
                        pauses, problem = link.pauses(), ""
                    if str(error) != problem:
                        log.warning("No connection to %s (%s). Trying again.", home.settings.address, error)
                    problem = str(error)
                    time.sleep(next(pauses))

    def _connect(self) -> None:
        home, settings = self._home, self._home.settings
        with (
            link.explained(settings.address),
            channels.dial(settings.address, settings.server_name, home.credentials()) as channel,
        ):
            self._link, flush, renewal = link.Link(channel, settings.name, home.path), False, 0.0
            try:
                while True:
                    if self._welcomed and time.monotonic() > renewal:
                        renewal = time.monotonic() + _RENEWAL_CHECK_SECONDS
                        if certificates.is_due(home.certificate()):
                            home.renew(link.ask_for_certificate(channel, "Renew", wire.Renewal()).pem)
                            log.info("Renewed %s.", home.path / CERTIFICATE)
                    self._handle(self._link.receive(_TICK))
            except _JobOver:
                flush = True
                raise
            finally:
                self._link.close(flush=flush)

    def _handle(self, incoming: Incoming | None) -> None:
        match incoming:
            case wire.Welcome():
                log.info("Connected to %s as %s.", self._home.settings.address, self._home.settings.name)
                self._welcomed, self._awaiting = True, None
            case wire.Offer():
                self._consider(incoming)
            case wire.Introduction():
                self._meet(incoming)
            case frames.Staging():
                self._answer(incoming)
            case (ending, model):
                self._conclude(ending, model)
            case None if self._awaiting and self._home.owners_answer(self._awaiting.terms) is not None:
                self._decide(self._awaiting)
            case None if self._part and self._home.has_withdrawn(self._part.proposal.run):
                self._decide(self._part.proposal)

    def _consider(self, offer: wire.Offer) -> None:
        try:
            proposal = Proposal.read(offer, self._home.settings.name, self._public_key)
        except Refusal as refusal:
            self._refuse(offer.run, "the job", refusal)
        else:
            self._decide(proposal)

    def _decide(self, proposal: Proposal) -> None:
        self._awaiting, run = None, proposal.run
        under_way = self._part if self._part and self._part.proposal == proposal else None
        try:
            # After a reconnection the engine must stay, for it holds the secrets of the sum under way.
            if under_way:
                under_way.review()
            else:
                self._leave()
                self._part = admit(self._home, proposal, lambda pending: self._ask(proposal, pending))
        except Refusal as refusal:
            self._leave()
            self._home.ledger(self._home.policy()).close()  # An earlier process may have set budget aside.
            pending = self._home.pending()
            self._awaiting = proposal if pending and pending.terms == proposal.terms else None
            if self._awaiting and self._home.owners_answer(proposal.terms) is not None:
                self._awaiting = None
            what = "to go on with the job" if under_way else "the job"
            self._refuse(run, f"{what} {quoted(proposal.job.name)}", refusal)
            return
        if self._part is None:
            self._awaiting = proposal
        else:
            log.info("Taking part in the job %s.", quoted(proposal.job.name))
            self._link.say(wire.Frame(decision=wire.Decision(run=run, answer=wire.Decision.ACCEPTED)))

    def _ask(self, proposal: Proposal, pending: Pending) -> None:
        self._home.ask_owner(pending, proposal.job)
        self._link.say(wire.Frame(decision=wire.Decision(run=proposal.run, answer=wire.Decision.UNDECIDED)))
        if self._prompt:
            self._home.answer(OwnersAnswer(pending.terms, self._prompt(pending.description)))
        elif proposal != self._shown:
            command = f"fedcore client approve {shlex.quote(str(self._home.path))}"
            log.warning("%s\nTo answer, run `%s`. The job's code is %s.", pending.description, command, pending.code)
            self._shown = proposal

    def _answer(self, staged: frames.Staging) -> None:
        if self._part is None:
            staged.discard()
            return
        part = self._part
        try:
            for reply in part.answer(m.decode_request(staged.take(mapped=True))):
                self._link.send(limits.upload(m.encode(reply), len(part.peers.roster), part.limits))
        except Malformed as error:
            log.warning("Ignored a message from the server: %s.", error)
        except Refusal as refusal:
            self._drop_out(part.proposal, refusal)

    def _meet(self, introduction: wire.Introduction) -> None:
        if (part := self._part) and part.proposal.run == introduction.run:
            try:
                part.peers.meet(introduction.roster)
            except Refusal as refusal:
                self._drop_out(part.proposal, refusal)

    def _drop_out(self, proposal: Proposal, refusal: Refusal) -> None:
        self._leave()
        self._refuse(proposal.run, f"to go on with the job {quoted(proposal.job.name)}", refusal)

    def _refuse(self, run: bytes, what: str, refusal: Refusal) -> None:
        self._link.say(wire.Frame(decision=wire.Decision(run=run, answer=wire.Decision.REFUSED, reason=refusal.code)))
        self._finish(InputError(f"Refused {what}. {refusal.detail}"))

    def _conclude(self, ending: wire.Ending, model: frames.Staging) -> None:
        folder = self._home.run_folder(ending.run)
        joined = len(ending.run) == 32 and (folder.path / JOB).exists()
        waited_for = self._awaiting is not None and self._awaiting.run == ending.run
        if self._part and self._part.proposal.run == ending.run:
            self._part = None  # First, since keeping the results may build a second model.
        error: FedcoreError | None = None
        if ending.completed and joined:
            if self._home.has_completed(ending.run):
                model.discard()  # The receipt was lost. A model that the owner may have checked is never replaced.
            else:
                results.keep(self._home, folder, ending.summary, model.take(mapped=True).tensors)
            last_model.forget(folder.path)
            log.info("The run is complete. Its results are in %s", folder.path)
        else:
            model.discard()
            error = (RunError if joined else InputError)(f"The server has ended the run: {ending.summary[:200]!r}")
        if ending.completed:
            self._link.say(wire.Frame(receipt=wire.Receipt(run=ending.run)))
        if waited_for:
            self._awaiting = None
        if joined:
            self._home.ledger(self._home.policy()).close(ending.run)
        if (joined or waited_for) and not ending.more_to_come:
            self._finish(error)

    def _leave(self) -> None:
        if self._part:
            self._part.close()
        self._part = None

    def _finish(self, error: FedcoreError | None) -> None:
        if self._once:
            raise _JobOver(error)
        if error:
            log.warning("%s", error)


def _log_terms(home: ClientHome) -> None:
    """A broken file should show now, not when a job comes. So should an edit that lost the budget."""
    policy = home.policy()
    statement = home.ledger(policy).statement()
    spent, budget = statement["epsilon_spent"], policy.budget.epsilon
    limit = ", and has no budget" if budget is None else f" of {budget:g}"
    approver = "are approved automatically" if policy.jobs.auto_approve else "wait for your approval"
    log.info(
        'The data set "%s" has spent ε = %.3g%s. Jobs that fit the policy %s.', policy.data.name, spent, limit, approver
    )
    if not statement["jobs"] and (others := statement["other_datasets"]):
        log.warning(
            "That name is new to the ledger, so its budget is whole. If it is %s, correct data.name.", quoted(*others)
        )
    if (home.path / SCHEMA).exists():
        home.schema()
    else:
        log.warning("There is no schema, so every new job will be refused. See `fedcore client schema --help`.")
    if not policy.data.path.exists():
        log.warning("%r does not exist, so every job will be refused. Correct data.path.", str(policy.data.path))
