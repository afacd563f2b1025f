"""fedcore's `Server` and `Client`s, with every message passed through its wire form."""

import os
from collections import deque
from contextlib import nullcontext
from unittest import mock

import numpy as np
import torch

from fedcore.aggregation.updates import LOSS, delta_slot
from fedcore.api import Job
from fedcore.engine import messages as m
from fedcore.engine.client import Client
from fedcore.engine.effects import Answer, RunEnded, Send, Work
from fedcore.engine.plan import Plan
from fedcore.engine.server import Server, first_state
from fedcore.engine.state import ClientState, Outcome
from fedcore.secagg import keys
from sums.work import Blank, Costs, Round

remembering = keys.verify


def plan_for(work: Round, **cohort) -> Plan:
    return Plan(Job(rounds=1, app=Blank(parameters=work.parameters, test_fraction=0), cohort=cohort))


def outcome(work: Round, client: int) -> Outcome:
    values = {delta_slot(str(layer)): torch.from_numpy(part) for layer, part in enumerate(work.update(client))}
    return Outcome(values | {LOSS: torch.zeros((), dtype=torch.float64)}, float(work.weight(client)))


@mock.patch.object(keys, "verify", remembering.__wrapped__)
def run(work: Round, **cohort) -> tuple[list[np.ndarray], Costs]:
    plan, costs = plan_for(work, **cohort), Costs()
    run_id = plan.run_id(os.urandom(16))
    identities = {f"client-{number:04}": keys.Identity.generate() for number in range(work.clients)}
    roster = {name: identity.public_key().public_bytes_raw() for name, identity in identities.items()}
    clients = {
        name: (number, Client(plan, run_id, name, identity, roster, os.urandom, ClientState()))
        for number, (name, identity) in enumerate(identities.items())
    }
    server = Server(plan, run_id, roster, first_state(plan))

    def answer(number, client, encoded):
        # Parties in one process share the work of checking signatures. Only those who are not timed may.
        sharing = mock.patch.object(keys, "verify", remembering) if number not in work.timed else nullcontext()
        with sharing, costs.charge(number):
            effects = client.receive(m.decode_request(encoded))
        if isinstance(effects[0], Work):
            trained = outcome(work, number)
            with costs.charge(number):
                effects = client.finish(trained)
        [reply] = [effect.reply for effect in effects if isinstance(effect, Answer)]
        with costs.charge(number):
            encoded = m.encode(reply)
        costs.uploaded[number] += encoded.size
        return encoded

    with costs.charge(None):
        effects = deque(server.start())
    while not isinstance(effect := effects.popleft() if effects else None, RunEnded):
        if effect is None:
            with costs.charge(None):
                effects += server.time_out()
        sent = None
        for name, request in effect.requests.items() if isinstance(effect, Send) else ():
            if request is not sent:
                with costs.charge(None):
                    sent, encoded = request, m.encode(request)
            number, client = clients[name]
            if number >= work.dropouts or not (isinstance(request, m.Inbox) and request.tag.sum == "update"):
                reply = answer(number, client, encoded)
                with costs.charge(None):
                    effects += server.receive(name, m.decode_reply(reply))
    if effect.failure:
        raise SystemExit(effect.failure)
    return [tensor.numpy() for tensor in server.state.model.values()], costs
