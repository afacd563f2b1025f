"""Asynchronous rounds: an update counts for less, the older the model that it was trained on."""

from dataclasses import replace

from fedcore.api.randomness import Entropy
from fedcore.api.tensors import Tensors
from fedcore.training import hooks
from fedcore.trusted.outcome import Outcome
from fedcore.trusted.stages.stage import Opened, Payload, Sealed, Stage, Terms


class Staleness(Stage):
    name = "staleness"

    def __init__(self, terms: Terms, payload: Payload) -> None:
        self.payload, self._strategy = payload, terms.job.strategy
        for staleness in range(1, terms.job.cohort.max_staleness + 1):
            hooks.discount(self._strategy, staleness)

    @classmethod
    def applies(cls, terms: Terms) -> bool:
        return terms.trains and terms.job.cohort.asynchronous

    def encode(self, outcome: Outcome, sealed: Sealed) -> Outcome:
        if not sealed.staleness:
            return outcome
        factor, owners = hooks.discount(self._strategy, sealed.staleness), sealed.payload.owners
        values = {slot: value * factor if slot in owners else value for slot, value in outcome.values.items()}
        return replace(outcome, values=values)

    def decode(self, opened: Opened, state: Tensors, entropy: Entropy) -> tuple[Opened, Tensors]:
        return replace(opened, notes={**opened.notes, "staleness": opened.staleness}), state
