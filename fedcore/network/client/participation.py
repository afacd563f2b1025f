"""A client's part in one run: drives its engine, and stores what the engine asks before anything leaves."""

import logging
import os
from collections.abc import Iterator

from fedcore.api.errors import PluginError
from fedcore.engine import messages as m
from fedcore.engine.client import Client
from fedcore.engine.effects import Answer, Charge, ClientEffect, Notice, Release, SaveClient, Work
from fedcore.engine.state import ClientState
from fedcore.network.client.consent import Proposal
from fedcore.network.client.home import ClientHome
from fedcore.privacy.policy import Policy, Refusal, objections
from fedcore.storage import checkpoint
from fedcore.training.worker import Worker

log = logging.getLogger("fedcore")

STATE = "state"


def require_willing(home: ClientHome, proposal: Proposal) -> Policy:
    """The policy as it stands. Raises `Refusal` if it, or the owner, is now against the run."""
    _require_present(home, proposal)
    policy = home.policy()
    try:
        found = list(objections(policy, proposal.job))
    except PluginError as error:
        raise Refusal("cannot_run", str(error)) from None
    if found:
        raise Refusal(found[0].code, " ".join(refusal.detail for refusal in found))
    return policy


def _require_present(home: ClientHome, proposal: Proposal) -> None:
    if home.has_withdrawn(proposal.run):
        raise Refusal("withdrawn", "The owner withdrew this client from the run.")


class Participation:
    def __init__(self, home: ClientHome, proposal: Proposal, worker: Worker, policy: Policy) -> None:
        self.proposal = proposal
        self._home, self._worker, self._data = home, worker, policy.data
        self._ledger = home.ledger(policy)
        self._path = home.run_folder(proposal.run).path / STATE
        if self._path.exists():
            cure = (
                f"Delete it: the client then sits out the rest of this run, and {policy.data.ledger.name} is unharmed."
            )
            state = checkpoint.read(self._path, ClientState, cure)
        elif self._ledger.has_released(proposal.run):
            # Starting afresh would forget which sums have had their one look.
            raise Refusal("lost_state", f"{self._path} is missing.")
        else:
            state = ClientState()
        self._client = Client(
            worker.plan, proposal.run, worker.name, home.identity(), proposal.roster, os.urandom, state
        )

    def answer(self, request: m.Request) -> Iterator[m.Reply]:
        """Raises `Refusal` if the client has to leave the run."""
        yield from self._carry_out(self._client.receive(request))

    def close(self) -> None:
        self._ledger.close(self.proposal.run)

    def _carry_out(self, effects: list[ClientEffect]) -> Iterator[m.Reply]:
        run = self.proposal.run
        for effect in effects:
            match effect:
                case Work():
                    self._reread_policy()
                    if effect.task == "update":
                        log.info("Round %d of %d.", effect.round, self.proposal.job.rounds)
                    outcome = self._worker.perform(effect, os.urandom, self._complain)
                    yield from self._carry_out(self._client.finish(outcome))
                case Charge():
                    self._ledger.charge(run, effect)
                case Release():
                    self._ledger.release(run, effect)
                case SaveClient():
                    checkpoint.write(self._path, effect.state, mode=0o600)
                case Notice():
                    log.warning("%s", effect.text)
                case Answer():
                    _require_present(self._home, self.proposal)
                    yield effect.reply

    def _reread_policy(self) -> None:
        policy = require_willing(self._home, self.proposal)
        if policy.data != self._data:
            raise Refusal(
                "withdrawn", "The policy names other data or another ledger than when the client joined the run."
            )
        self._ledger = self._home.ledger(policy)

    def _complain(self, error: Exception) -> None:
        log.warning("Sitting this out. %s", self._home.keep_private(error))
