"""Chooses how an update travels as integers, and writes any result in that form."""

import math
from dataclasses import replace

import numpy as np
import torch

from fedcore.api.tensors import Tensors
from fedcore.trusted.outcome import Outcome
from fedcore.trusted.secagg.fixed_point import FixedPoint
from fedcore.trusted.secagg.layout import Layout
from fedcore.trusted.secagg.ring import Vector
from fedcore.trusted.stages.stage import Payload, Stage, Terms

SMALL_UPDATE = 512
"""Up to this many numbers are encoded wide, as the extra bytes cost less than a sum to set a scale."""
_LARGEST = torch.finfo(torch.float32).max


class Encoding(Stage):
    name = "encoding"

    def __init__(self, terms: Terms, payload: Payload) -> None:
        job, shapes, exact = terms.job, payload.shapes, payload.exact
        if job.aggregation.is_robust:
            # A faulty client could make a shared scale too coarse for everyone else.
            layout = Layout(floats=shapes | exact)
        elif sum(map(math.prod, shapes.values())) <= SMALL_UPDATE and not (job.blocks or job.compression):
            layout = Layout(wide=shapes | exact)
        elif job.compression and job.compression.bits:
            packed = frozenset(slot for slot, name in payload.owners.items() if name in payload.large)
            layout = Layout(wide=exact, scaled=shapes, packed=packed, bits=job.compression.bits)
        else:
            layout = Layout(wide=exact, scaled=shapes)
        self.payload = replace(payload, layout=layout)

    @classmethod
    def applies(cls, terms: Terms) -> bool:
        return terms.trains


def as_integers(outcome: Outcome, encoding: FixedPoint, reserved: bool) -> Vector:
    """`reserved` says that the client was in the sum that set the scale."""
    values = outcome.values
    untrained = {slot.name: torch.zeros(()).expand(slot.shape) for slot in encoding.slots if slot.name not in values}
    return encoding.encode(values | untrained, outcome.weight, reserved)


def as_magnitudes(outcome: Outcome, encoding: FixedPoint, layout: Layout) -> Vector:
    """For the sum that sets the scale.

    Were the weights summed here too, the two totals would differ by that of a client who left between the sums.
    """
    peaks = layout.magnitudes(outcome.values)
    return encoding.encode({slot: outcome.weight * peak for slot, peak in peaks.items()}, 1.0)


def as_floats(values: Tensors, encoding: FixedPoint) -> Vector:
    """For a robust method: 32-bit floats, in the places of the whole numbers."""
    words = np.zeros(encoding.length, dtype=np.uint32)
    places = torch.from_numpy(words.view(np.float32))[: encoding.narrow].split([slot.size for slot in encoding.slots])
    for slot, place in zip(encoding.slots, places, strict=True):
        place.copy_(values[slot.name].detach().reshape(-1)).clamp_(-_LARGEST, _LARGEST)
    return Vector(words, encoding.narrow, encoding.limbs)
