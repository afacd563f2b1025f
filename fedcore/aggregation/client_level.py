"""Client-level DP: a client's whole upload is clipped, and the clip follows a quantile (Andrew et al., 2021)."""

import math
from collections.abc import Mapping

import torch

from fedcore.aggregation.layout import Shapes
from fedcore.aggregation.noisy_sum import Part
from fedcore.api.sections import Privacy
from fedcore.api.tensors import Tensors
from fedcore.privacy.clipping import clip_rows

UNCLIPPED = "unclipped"
"""+½ from a client whose update was within the clip, and −½ from one whose was not."""

QUANTILE = 0.5
QUANTILE_SHARE = 0.05
_CLIP_RATE = 0.2


def quantile_of(privacy: Privacy) -> float:
    """0 where the clip is fixed."""
    return QUANTILE if privacy.clip_quantile is None else privacy.clip_quantile


def parts(shapes: Shapes, privacy: Privacy) -> list[Part]:
    """Updates travel in units of the clip, so that no clip the server names can change what they cost."""
    if not quantile_of(privacy):
        return [Part(shapes, 1.0, 1.0)]
    return [Part(shapes, 1.0, 1 - QUANTILE_SHARE), Part({UNCLIPPED: ()}, 0.5, QUANTILE_SHARE)]


def clip_update(values: Tensors, clip: float) -> Tensors:
    """On a client: everything that it uploads, jointly, in units of the clip and no longer than 1."""
    scaled = [(value.double() / clip)[None] for value in values.values()]
    within = math.hypot(*(float(part.norm()) for part in scaled)) <= 1
    clipped = {name: part[0] for name, part in zip(values, clip_rows(scaled, 1.0), strict=True)}
    return clipped | {UNCLIPPED: torch.tensor(0.5 if within else -0.5)}


def restore(
    noisy: Mapping[str, torch.Tensor], clip: float, clients: int, privacy: Privacy, staleness: float = 0.0
) -> tuple[Tensors, float]:
    """On the server: the sum in the model's own units, and the next round's clip."""
    values = {name: value * clip for name, value in noisy.items() if name != UNCLIPPED}
    if UNCLIPPED not in noisy:
        return values, clip
    unclipped = min(max(float(noisy[UNCLIPPED]) / clients + 0.5, 0.0), 1.0)
    # Stale updates were cut to an earlier clip, so it must move slowly enough to be much the same.
    step = _CLIP_RATE / (1 + staleness) * (unclipped - quantile_of(privacy))
    # The bounds keep a long run of updates that are all zero from driving the clip to nothing.
    return values, min(max(clip * math.exp(-step), 1e-30), 1e30)
