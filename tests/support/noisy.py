"""The rig, for jobs whose noise is distributed or central."""

from collections import deque
from functools import cache
from unittest import mock

import torch

from fedcore.api import Job
from fedcore.engine import folding
from fedcore.engine.plan import Plan
from fedcore.engine.server import Server
from fedcore.engine.state import Outcome, ServerState
from fedcore.secagg.keys import digest
from tests.support.rig import Exact, Rig, through_codec

MODES = [("record", "distributed"), ("client", "distributed"), ("client", "central")]


@cache
def noisy_plan(unit="record", noise="distributed", hidden=0, rounds=1, colluders=1, size=None, test=0.0, **privacy):
    return Plan(
        Job(
            rounds=rounds,
            app=Exact(hidden=hidden, test_fraction=test),
            cohort={"colluders": colluders, "size": size, "retries": 3},
            privacy={"unit": unit, "noise": noise} | privacy,
        )
    )


class NoisyRig(Rig):
    """Every client's values are zero, so a sum holds nothing but noise."""

    def __init__(self, plan, clients=5):
        self.noise_keys, self.opened = {}, []
        super().__init__(plan, clients)

    def restart_server(self):
        state = through_codec(self.saved_server, ServerState)
        self.server = Server(self.plan, self.run, self.roster, state, self.entropy)
        self.pending = deque(self.server.start())

    def outcome(self, name, work):
        self.noise_keys[name] = key = digest("noise", name, len(self.effects[name]))
        zeros = {slot: torch.zeros(shape) for slot, shape in self.plan.layout(work.task).whole.items()}
        return Outcome(zeros, noise_key=key)

    def play(self, *arguments, **options):
        """`opened` gathers each sum's task, its number of clients and its values, as the strategy gets them."""
        complete = folding.complete_noise

        def watched(plan, task, total, clients, entropy):
            total = complete(plan, task, total, clients, entropy)
            self.opened.append((task, clients, dict(total.values)))
            return total

        with mock.patch.object(folding, "complete_noise", watched):
            return super().play(*arguments, **options)
