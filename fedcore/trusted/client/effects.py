"""What a client asks of its driver. Effects must be carried out in order: a save is durable before the next."""

from dataclasses import dataclass, field

from fedcore.api.tensors import Bundle, Tensors
from fedcore.trusted.client.downloads import Version
from fedcore.trusted.client.state import ClientState
from fedcore.trusted.messages import Reply
from fedcore.trusted.outcome import Memory
from fedcore.trusted.privacy.budget import Cost


@dataclass(frozen=True)
class Notice:
    """Something for the local log. It is never sent."""

    text: str


@dataclass(frozen=True)
class Work:
    """Compute this on the client's data, and pass the `Outcome` to `Client.finish`."""

    query: str
    round: int
    model: Tensors
    shared: Bundle
    memory: Memory | None
    count: float | None
    stages: Bundle = field(default_factory=dict)


@dataclass(frozen=True)
class Charge:
    """Enter this in the ledger. The same round and purpose come again only if their first result was never saved."""

    round: int
    purpose: str
    cost: Cost


@dataclass(frozen=True)
class Release:
    """List this in the ledger: the next `Answer` is a new upload. A retry makes one, and a repeated request none."""

    round: int
    sum: str
    values: int
    """How many numbers it holds, besides the weight and the saturation flag."""
    members: int
    """The size of the sealed cohort. The sum may be opened over fewer, down to the threshold."""


@dataclass(frozen=True)
class SaveClient:
    state: ClientState


@dataclass(frozen=True)
class KeepModel:
    """Give this to the next `Client` of the run, as `held`. Losing it costs only a download."""

    version: Version


@dataclass(frozen=True)
class Answer:
    reply: Reply


ClientEffect = Work | Charge | Release | SaveClient | KeepModel | Answer | Notice
