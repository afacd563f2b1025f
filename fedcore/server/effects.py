"""What the server asks of its driver. Effects must be carried out in order: a save is durable before the next."""

from collections.abc import Mapping
from dataclasses import dataclass

from fedcore.server.state import Record, ServerState
from fedcore.trusted.client.effects import Notice
from fedcore.trusted.messages import Request, Tag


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
class SumOpened:
    """For the audit trail."""

    tag: Tag
    members: int
    contributors: Mapping[str, int]
    """The round in which each did its work. In asynchronous rounds that may be before the sum's."""


@dataclass(frozen=True)
class RoundEnded:
    """`state` must be saved, like a `SaveServer`'s. Round 0 comes before the first."""

    record: Record
    state: ServerState


@dataclass(frozen=True)
class RunEnded:
    failure: str | None = None


ServerEffect = Send | Wait | SaveServer | SumOpened | RoundEnded | RunEnded | Notice
