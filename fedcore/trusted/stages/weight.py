"""Turns a sum of updates into their weighted mean. A client multiplies by its weight as it encodes, to save a copy."""

from dataclasses import replace

import torch

from fedcore.api.randomness import Entropy
from fedcore.api.tensors import Tensors
from fedcore.trusted.secagg.fixed_point import Sum
from fedcore.trusted.stages.stage import CorruptSum, Opened, Payload, Stage, Terms


class Weight(Stage):
    name = "weight"

    def __init__(self, terms: Terms, payload: Payload) -> None:
        self.payload, self._averages = payload, terms.trains

    @classmethod
    def applies(cls, terms: Terms) -> bool:
        return True

    def decode(self, opened: Opened, state: Tensors, entropy: Entropy) -> tuple[Opened, Tensors]:
        if not opened.weight > 0:
            raise CorruptSum("the weights add up to nothing")
        if not self._averages:
            return opened, state
        total, dtypes = Sum(opened.values, opened.weight, opened.saturated), self.payload.dtypes
        # A whole model in float64 would set the server's peak memory. Noisy sums are in float64 already.
        kinds = {} if isinstance(opened.values, dict) else dtypes
        means = {slot: total.mean(slot, kinds.get(slot, torch.float64)) for slot in opened.values}
        return replace(opened, values=means), state
