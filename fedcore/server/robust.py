"""Aggregation that withstands faulty clients. It needs each update, and ignores weights, which a client can invent.

The median and the trimmed mean are Yin et al.'s (2018), and Krum and Multi-Krum are Blanchard et al.'s (2017).
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fedcore.api.sections import Aggregation
from fedcore.trusted.secagg.fixed_point import FixedPoint, Sum
from fedcore.trusted.updates import HAS_LOSS, LOSS

_CHUNK = 1 << 16


def is_usable(words: Tensor, encoding: FixedPoint) -> bool:
    whole = words.dtype == torch.int32 and words.shape == (encoding.length,)
    return whole and bool(words.view(torch.float32).isfinite().all())


def combine(uploads: Sequence[Tensor], encoding: FixedPoint, options: Aggregation) -> Sum:
    """As the sum that the uploads would have had, at a weight of 1 each, if all were the robust result."""
    count, sizes = len(uploads), [slot.size for slot in encoding.slots]
    floats = [words.view(torch.float32)[: encoding.narrow].split(sizes) for words in uploads]
    slots = {slot.name: [parts[place] for parts in floats] for place, slot in enumerate(encoding.slots)}
    # The margin keeps a product such as 3.0000000000000004 from becoming four.
    faulty = math.ceil(options.faulty * count - 1e-9)
    if options.method == "krum":
        faulty = min(faulty, (count - 3) // 2)
        weights = [parts for name, parts in slots.items() if name not in (LOSS, HAS_LOSS)]
        best = _krum_order(weights, count, faulty)[: min(options.chosen or count, count - faulty)]
        slots, trimmed = {name: [parts[client] for client in best] for name, parts in slots.items()}, 0
    else:
        trimmed = min(faulty if options.method == "trimmed_mean" else count, (count - 1) // 2)
    values = {
        slot.name: _trimmed_mean(slots[slot.name], trimmed).reshape(slot.shape) * count for slot in encoding.slots
    }
    return Sum(values, weight=float(count), saturated=0)


def _trimmed_mean(parts: Sequence[Tensor], trimmed: int) -> Tensor:
    kept = (rows.sort(dim=0).values[trimmed:-trimmed] if trimmed else rows for rows in _blocks(parts))
    return torch.cat([rows.mean(dim=0) for rows in kept])


def _krum_order(slots: Sequence[Sequence[Tensor]], count: int, faulty: int) -> list[int]:
    """The clients, by the sum of squared distances to their n − f − 2 nearest others."""
    squares = torch.zeros(count, count, dtype=torch.float64)
    for parts in slots:
        for rows in _blocks(parts):
            # Not through inner products, where a huge update would swamp the digits of the distances.
            squares += torch.cdist(rows, rows, compute_mode="donot_use_mm_for_euclid_dist").square()
    return squares.sort(dim=1).values[:, 1 : count - faulty - 1].sum(dim=1).argsort(stable=True).tolist()


def _blocks(parts: Sequence[Tensor]) -> Iterator[Tensor]:
    """A row for each client, a few columns at a time."""
    for chunks in zip(*(part.split(_CHUNK) for part in parts), strict=True):
        yield torch.stack(chunks).double()
