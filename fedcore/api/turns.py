"""What passes between fedcore and a client app that owns its training loop."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from fedcore.api.tensors import Bundle


@dataclass(frozen=True, kw_only=True)
class Turn:
    """What `ClientApp.fit` and `ClientApp.evaluate` are asked for."""

    client: str
    round: int
    """From 1."""
    lr: float
    """This round's `train.lr`, after any schedule."""
    batch_size: int | None
    epochs: int | None
    steps: int | None
    """These three are None unless `[train]` sets them."""
    memory: Bundle
    """A copy of what `fit` kept when this client was last counted."""


@dataclass(frozen=True, kw_only=True)
class Result:
    """What they answer."""

    rows: int
    """How many examples were used: the client's weight in the mean. With 0 it sits out."""
    loss: float | None = None
    """The mean loss. From `evaluate` it is the metric "loss"."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    """From `evaluate`: a mean for each name in `ClientApp.metrics`. No other leaves the client."""
    steps: int | None = None
    """From `fit`: how many steps it took, for a strategy that has a `report`."""
    memory: Bundle | None = None
    """From `fit`: what to keep for the next turn. With None the memory stays as it was."""
