"""A server and its clients in one process, with real keys and every message passed through its wire form."""

import logging
import os
import random
from collections import deque
from collections.abc import Callable, Iterator, Mapping

from fedcore.api.errors import RunError
from fedcore.api.randomness import Entropy, derive_seed, expand
from fedcore.api.sections import Simulation
from fedcore.engine import messages as m
from fedcore.engine.client import Client
from fedcore.engine.effects import Answer, ClientEffect, Notice, RoundEnded, RunEnded, Send, Work
from fedcore.engine.plan import Plan
from fedcore.engine.server import Server
from fedcore.engine.state import ClientState, ServerState
from fedcore.secagg.keys import Identity, digest
from fedcore.simulation import faults
from fedcore.simulation.population import Population
from fedcore.storage.runs import Traffic
from fedcore.training.worker import Worker

log = logging.getLogger("fedcore")

_STAGES = (m.Ready, m.Keys, m.Shares, m.Upload, m.Confirmation, m.Reveal)


class Federation:
    """A crash takes the server and the clients together, so their states are saved together, between rounds."""

    def __init__(
        self,
        plan: Plan,
        population: Population,
        server: ServerState,
        clients: Mapping[str, ClientState],
        traffic: Traffic,
        make_server: Callable[..., Server] = Server,
        make_client: Callable[..., Client] = Client,
    ) -> None:
        self.traffic = traffic
        self._seed, self._options = plan.job.seed, plan.job.simulation or Simulation()
        run = plan.run_id(os.urandom(16))
        identities = {name: Identity.generate() for name in population}
        roster = {name: identity.public_key().public_bytes_raw() for name, identity in identities.items()}
        self._server = make_server(plan, run, roster, server, self._central_entropy)
        self._workers = {name: Worker(plan, name, data) for name, data in population.items()}
        self._clients = {
            name: make_client(plan, run, name, identity, roster, os.urandom, clients.get(name, ClientState()))
            for name, identity in identities.items()
        }
        self._job, self._faulty = plan.job, set(faults.faulty_clients(plan.job, population))
        self._complaints: dict[str, Exception] = {}

    def rounds(self) -> Iterator[tuple[RoundEnded, dict[str, ClientState]]]:
        """Each round as it ends, with the clients' states. Raises `RunError` if the run fails."""
        effects = deque(self._server.start())
        said = None
        while True:
            # Nothing is left to deliver, so whoever the server still waits for has vanished.
            match effect := effects.popleft() if effects else None:
                case None:
                    effects += self._server.time_out()
                case Send():
                    for name, reply in self._deliver(effect.requests):
                        effects += self._server.receive(name, reply)
                case Notice():
                    # Every retry of a hopeless round has the same story.
                    if effect != said:
                        log.info("%s", effect.text)
                    said = effect
                case RoundEnded():
                    yield effect, {name: client.end_round() for name, client in self._clients.items()}
                case RunEnded(failure=None):
                    return
                case RunEnded():
                    raise RunError(effect.failure) from next(reversed(self._complaints.values()), None)

    def _deliver(self, requests: Mapping[str, m.Request]) -> Iterator[tuple[str, m.Reply]]:
        sent: m.Request | None = None
        for name, request in requests.items():
            if request is not sent:
                sent, encoded = request, m.encode(request)
            self.traffic.bytes_down += encoded.size
            for reply in self._carry_out(name, self._clients[name].receive(m.decode_request(encoded))):
                if not self._has_vanished(name, reply):
                    answer = m.encode(reply)
                    self.traffic.bytes_up += answer.size
                    yield name, m.decode_reply(answer)

    def _carry_out(self, name: str, effects: list[ClientEffect]) -> Iterator[m.Reply]:
        for effect in effects:
            match effect:
                case Work():
                    entropy = self._entropy(name, effect)
                    outcome = self._workers[name].perform(effect, entropy, lambda error: self._complain(name, error))
                    if effect.task == "update" and name in self._faulty:
                        outcome = faults.spoil(self._job, outcome, name, effect.round)
                    yield from self._carry_out(name, self._clients[name].finish(outcome))
                case Answer():
                    yield effect.reply
                case Notice():
                    log.warning("%s: %s", name, effect.text)

    def _entropy(self, name: str, work: Work) -> Entropy:
        if self._options.seeded_noise:
            return expand(digest("seeded noise", self._seed, name, work.round, work.task))
        return os.urandom

    def _central_entropy(self, count: int) -> bytes:
        if not self._options.seeded_noise:
            return os.urandom(count)
        state = self._server.state
        return expand(digest("seeded central noise", self._seed, state.record.round, state.done))(count)

    def _complain(self, name: str, error: Exception) -> None:
        if str(error) not in self._complaints:
            self._complaints[str(error)] = error
            log.warning("%s: %s", name, error)

    def _has_vanished(self, name: str, reply: m.Reply) -> bool:
        """Each cohort loses its share of clients, each at a stage of its own, from which on it says nothing."""
        if not self._options.dropout or isinstance(reply, m.Decline):
            return False
        tag = reply.tag
        fate = random.Random(derive_seed(self._seed, "dropout", tag.round, tag.attempt, name))
        vanishes, stage, in_scale = fate.random() < self._options.dropout, fate.choice(_STAGES), fate.random() < 0.5
        return vanishes and (in_scale or tag.sum != "scale") and _STAGES.index(type(reply)) >= _STAGES.index(stage)
