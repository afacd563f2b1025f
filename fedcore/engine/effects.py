"""What the engine asks of its driver. Effects must be carried out in order: a `Save` is durable before the next."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from fedcore.api.tensors import Bundle, Tensors
from fedcore.api.tuning import Tuning
from fedcore.engine.downloads import Version
from fedcore.engine.messages import Reply, Request, SumName, Task
from fedcore.engine.state import ClientState, Memory, Record, ServerState
from fedcore.privacy.budget import Cost


@dataclass(frozen=True)
class Notice:
    """Something for the local log. It is never sent."""

    text: str


@dataclass(frozen=True)
class Send:
    """A request for each of these clients. Those who get the same one share the object."""

    requests: Mapping[str, Request]


@dataclass(frozen=True)
class Wait:
    """Call `time_out` after this long, unless another `Wait` comes first."""

    seconds: float


@dataclass(frozen=True)
class SaveServer:
    state: ServerState


@dataclass(frozen=True)
class RoundEnded:
    """`state` must be saved, like a `SaveServer`'s. Round 0 is the statistics before training."""

    record: Record
    state: ServerState


@dataclass(frozen=True)
class RunEnded:
    failure: str | None = None


@dataclass(frozen=True)
class Work:
    """Compute this on the client's data, and pass the `Outcome` to `Client.finish`."""

    task: Task
    round: int
    model: Tensors
    shared: Bundle
    memory: Memory | None
    count: float | None
    clip: float | None = None
    bases: Tensors = field(default_factory=dict)
    tuning: Tuning | None = None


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
    sum: SumName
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


ServerEffect = Send | Wait | SaveServer | RoundEnded | RunEnded | Notice
ClientEffect = Work | Charge | Release | SaveClient | KeepModel | Answer | Notice
