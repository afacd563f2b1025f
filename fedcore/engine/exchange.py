"""Runs the server's script as a state machine.

The script is a generator that reads from top to bottom. It yields an `Ask` and is resumed when everyone asked has
answered or time is up; anything else that it yields is an effect for the driver.
"""

from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from fedcore.engine.effects import Send, ServerEffect, Wait
from fedcore.engine.messages import Decline, Reply, Request


@dataclass
class Ask:
    requests: Mapping[str, Request]
    reply: type
    accept: Callable[[str, Any], bool]
    """Takes in a client's one reply, or returns False, leaving no trace of it, if it is malformed."""
    missing: dict[str, str] = field(default_factory=dict)
    """Filled in with the reason for each client whose reply was not taken."""


T = TypeVar("T")
Script = Generator[Ask | ServerEffect, None, T]


class Exchange:
    def __init__(self, script: Script[None], timeout: float) -> None:
        self._script, self._timeout = script, timeout
        self._ask: Ask | None = None
        self._waiting: dict[str, Request] = {}

    def start(self) -> list[ServerEffect]:
        return self._advance()

    def unaided(self) -> Iterator[ServerEffect]:
        """In place of `start`, for a script that asks nothing: each effect as it comes."""
        for step in self._script:
            assert not isinstance(step, Ask)
            yield step

    def receive(self, client: str, reply: Reply) -> list[ServerEffect]:
        """A reply that is late, repeated or never asked for changes nothing."""
        request = self._waiting.get(client)
        if self._ask is None or request is None or reply.tag != request.tag:
            return []
        if isinstance(reply, Decline):
            return self.give_up(client, reply.reason)
        if not isinstance(reply, self._ask.reply):
            return []
        if not self._ask.accept(client, reply):
            return self.give_up(client, "malformed")
        del self._waiting[client]
        return self._advance()

    def outstanding(self, client: str) -> Request | None:
        """The request whose answer is still awaited from this client, to send again after it reconnects."""
        return self._waiting.get(client)

    def give_up(self, client: str, reason: str) -> list[ServerEffect]:
        """Stops waiting for one client at this stage."""
        if self._ask is None or self._waiting.pop(client, None) is None:
            return []
        self._ask.missing[client] = reason
        return self._advance()

    def time_out(self) -> list[ServerEffect]:
        """The last `Wait` has run out."""
        return [effect for client in list(self._waiting) for effect in self.give_up(client, "silent")]

    def _advance(self) -> list[ServerEffect]:
        effects: list[ServerEffect] = []
        while not self._waiting:
            self._ask = None
            step = next(self._script, None)
            if step is None:
                break
            if isinstance(step, Ask):
                self._ask, self._waiting = step, dict(step.requests)
                effects += [Send(step.requests), Wait(self._timeout)]
            else:
                effects.append(step)
        return effects
