"""What a client must remember across a restart."""

from dataclasses import dataclass, field

from fedcore.trusted.outcome import Memory, Outcome


@dataclass(frozen=True)
class Receipt:
    """What a client knows at first hand of the masked sum that it put an update into."""

    round: int
    attempt: int
    names: tuple[str, ...] = ()
    """The survivors that it signed or, until then, the members who masked."""
    may_drop: int = 0
    """How many of those may be missing from the sum."""
    is_signed: bool = False


@dataclass(frozen=True)
class ClientState:
    round: int = -1
    query: str = ""
    """With `round`, the latest query that the client has answered. It never goes back to an earlier one."""
    inputs: bytes = b""
    """The hash of all that it was given for that. Empty after an upgrade, which hashes it otherwise."""
    outcome: Outcome | None = None
    """Kept where a retry must resend it."""
    sealed: tuple[int, int, int] = (0, 0, 0)
    """The latest round, attempt and sum that the client has joined."""
    opened: tuple[str, ...] = ()
    """The sums of this round's work that it has helped to unmask or, where it may upload only once, uploaded to."""
    answered: dict[str, int] = field(default_factory=dict)
    """How often it has answered each query."""
    members: bytes = b""
    """Where all sums must cover the same clients: a hash of those in the first that it helped to unmask."""
    count: float | None = None
    """The noisy count of its training units."""
    memory: Memory | None = None
    next_memory: Memory | None = None
    """Takes the place of `memory` if the update of `next_memory_round` was counted."""
    next_memory_round: int = 0
    receipt: Receipt | None = None
    """For `memory`."""
    next_receipt: Receipt | None = None
    """For `next_memory`, once its update is uploaded."""
