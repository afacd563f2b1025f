"""The rig, for jobs whose noise is distributed or central."""

from functools import cache
from unittest import mock

import torch

from fedcore.api import Job
from fedcore.trusted.contract import Contract
from fedcore.trusted.outcome import Outcome
from fedcore.trusted.secagg.keys import digest
from tests.support.contracts import layout_of, stage_of
from tests.support.rig import Exact, Rig

MODES = [("record", "distributed"), ("client", "distributed"), ("client", "central")]


@cache
def noisy_contract(unit="record", noise="distributed", hidden=0, rounds=1, colluders=1, size=None, test=0.0, **privacy):
    return Contract.of(
        Job(
            rounds=rounds,
            app=Exact(hidden=hidden, test_fraction=test),
            cohort={"colluders": colluders, "size": size, "retries": 3},
            privacy={"unit": unit, "noise": noise} | privacy,
        )
    )


class NoisyRig(Rig):
    """Every client's values are zero, so a sum holds nothing but noise."""

    def __init__(self, contract, clients=5):
        self.noise_keys, self.opened = {}, []
        super().__init__(contract, clients)

    def outcome(self, name, work):
        self.noise_keys[name] = key = digest("noise", name, len(self.effects[name]))
        zeros = {slot: torch.zeros(shape) for slot, shape in layout_of(self.contract, work.query).whole.items()}
        return Outcome(zeros, noise_key=key)

    def play(self, *arguments, **options):
        """`opened` gathers each sum's task, its number of clients and its values, as the strategy gets them."""
        kind = type(stage_of(self.contract, "noise"))
        decode = kind.decode

        def watched(stage, opened, *rest):
            opened, state = decode(stage, opened, *rest)
            [query] = [name for name in self.contract.clauses if stage_of(self.contract, "noise", name) is stage]
            self.opened.append((query, len(opened.survivors), dict(opened.values)))
            return opened, state

        with mock.patch.object(kind, "decode", watched):
            return super().play(*arguments, **options)
