"""Carries a federation's messages on a virtual clock, as the deployed driver does on a real one.

Whatever takes time is a process: a generator that yields the time at which it is to go on.
"""

import heapq
import math
from collections import deque
from collections.abc import Collection, Generator, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, replace
from itertools import count

from fedcore.server.cohorts import GRACE_SECONDS, OPEN_GRACE_SECONDS
from fedcore.server.effects import RoundEnded, Send, ServerEffect, Wait
from fedcore.server.state import ServerState
from fedcore.simulation.devices import device_of
from fedcore.simulation.federation import Federation
from fedcore.simulation.population import Population
from fedcore.storage.runs import Traffic
from fedcore.trusted import messages as m
from fedcore.trusted.client.effects import Work
from fedcore.trusted.client.state import ClientState
from fedcore.trusted.outcome import Outcome
from fedcore.trusted.work.workspace import Workspace

Process = Iterator[float]


@dataclass(frozen=True)
class _Letter:
    """A request that has been through its wire form. Those who get the same one share it."""

    request: m.Request
    size: int


class TimedFederation(Federation):
    """Each round's record has the time at which it ended."""

    def __init__(
        self,
        workspace: Workspace,
        population: Population,
        server: ServerState,
        states: MutableMapping[str, ClientState],
        traffic: Traffic,
        faulty: Collection[str] = (),
        now: float = 0.0,
    ) -> None:
        super().__init__(workspace, population, server, states, traffic, faulty=faulty)
        self._devices = {name: device_of(workspace.job, name) for name in population}
        self._grace = min(
            OPEN_GRACE_SECONDS if workspace.job.cohort.open else GRACE_SECONDS, workspace.job.cohort.timeout
        )
        self._now, self._deadline = now, math.inf
        self._effects: deque[ServerEffect] = deque()
        self._due: list[tuple[float, int, Process]] = []
        self._order = count()
        self._mail: dict[str, _Letter] = {}
        """Each device's next request. A later one takes its place."""
        self._busy: set[str] = set()
        self._away = {name: now for name, device in self._devices.items() if not device.presence.is_on(now)}
        """The devices that are off, and since when."""
        self._enough_since = now if self._has_enough() else math.inf

    def _converse(self) -> Iterator[ServerEffect]:
        for name in self._devices:
            self._resume(self._come_and_go(name))
        self._resume(self._review_after_grace())
        self._take_attendance()
        self._effects += self._server.start()
        while True:
            match effect := self._effects.popleft() if self._effects else None:
                case None:
                    self._tick()
                case Send():
                    self._post(effect.requests)
                case Wait():
                    self._deadline = self._now + effect.seconds
                    if self._away:
                        self._schedule(self._now, self._review())
                case RoundEnded():
                    yield replace(effect, record=replace(effect.record, clock=self._now))
                case _:
                    yield effect

    def _is_idle(self, name: str) -> bool:
        return name not in self._busy and super()._is_idle(name)

    def _tick(self) -> None:
        if self._due and self._due[0][0] <= self._deadline:
            self._now, _, process = heapq.heappop(self._due)
            self._resume(process)
        else:
            self._now = self._deadline
            self._effects += self._server.time_out()

    def _resume(self, process: Process) -> None:
        self._schedule(next(process, math.inf), process)

    def _schedule(self, time: float, process: Process) -> None:
        if time < math.inf:
            heapq.heappush(self._due, (time, next(self._order), process))

    def _post(self, requests: Mapping[str, m.Request]) -> None:
        sent: m.Request | None = None
        for name, request in requests.items():
            if name in self._away:
                continue
            if request is not sent:
                sent, encoded = request, m.encode(request)
                letter = _Letter(m.decode_request(encoded), encoded.size)
            self._mail[name] = letter
            if name not in self._busy:
                self._busy.add(name)
                self._schedule(self._now, self._serve(name))

    def _serve(self, name: str) -> Process:
        """A device does one thing at a time: it downloads a request, does any work, and uploads its answer."""
        device = self._devices[name]
        while letter := self._mail.pop(name, None):
            request = letter.request
            if not (
                self._is_awaited(name, request) and (yield from self._carry(name, device.seconds_down(letter.size)))
            ):
                continue
            self.traffic.bytes_down += letter.size
            reply = self._carry_out(name, self._client(name).receive(request))
            if isinstance(reply, Work):
                reply = self._finish(name, (yield from self._work(name, request, reply)))
            if reply and self._has_vanished(name, reply):
                self._resume(self._lose(name, request))
            elif reply and (yield from self._carry(name, device.seconds_up((answer := m.encode(reply)).size))):
                self.traffic.bytes_up += answer.size
                self._effects += self._server.receive(name, m.decode_reply(answer))
        self._busy.remove(name)

    def _carry(self, name: str, seconds: float) -> Generator[float, None, bool]:
        """Whether a message gets through. It is lost if the device goes off first."""
        presence = self._devices[name].presence
        if not presence.is_on(self._now):
            return False
        yield min(self._now + seconds, off := presence.next_change(self._now))
        return self._now < off

    def _work(self, name: str, invite: m.Request, work: Work) -> Generator[float, None, Outcome]:
        """It pauses while the device is off. It is computed only at its end, and not at all if it is too late."""
        device = self._devices[name]
        left = device.seconds_for(self._job, self._workspace.contract.clauses[work.query], self._population[name])
        while (off := device.presence.next_change(self._now)) <= self._now + left:
            left = max(left - (off - self._now), 0)
            yield device.presence.next_change(off)
        yield self._now + left
        if work.round < self._server.state.record.round and not self._is_awaited(name, invite):
            return Outcome(failure="lost_place")
        return self._perform(name, work, device.memory)

    def _is_awaited(self, name: str, request: m.Request) -> bool:
        awaited = self._server.outstanding(name)
        return awaited is not None and (type(awaited), awaited.tag) == (type(request), request.tag)

    def _lose(self, name: str, request: m.Request) -> Process:
        """To the server, a client that `simulation.dropout` makes vanish has lost its connection."""
        yield self._now + self._grace
        if self._is_awaited(name, request):
            self._effects += self._server.give_up(name, "silent")

    def _come_and_go(self, name: str) -> Process:
        while True:
            yield self._devices[name].presence.next_change(self._now)
            if name not in self._away:
                self._away[name] = self._now
            else:
                del self._away[name]
                if request := self._server.outstanding(name):
                    self._post({name: request})
            self._enough_since = min(self._enough_since, self._now) if self._has_enough() else math.inf
            self._resume(self._review_after_grace())
            self._take_attendance()

    def _has_enough(self) -> bool:
        return len(self._devices) - len(self._away) >= self._workspace.contract.smallest

    def _take_attendance(self) -> None:
        if not self._job.cohort.open:
            return
        effects = self._server.attend({name: key for name, key in self._roster.items() if name not in self._away})
        # If mere coming and going put the timeout off, a hopeless run would never end.
        if not all(isinstance(effect, Wait) for effect in effects):
            self._effects += effects

    def _review_after_grace(self) -> Process:
        yield self._now + self._grace
        yield from self._review()

    def _review(self) -> Process:
        """Stops waiting for the absent. With too few present, that would only burn through the retries."""
        for name, since in list(self._away.items()):
            is_due = name in self._away and max(since, self._enough_since) + self._grace <= self._now
            if is_due and (effects := self._server.give_up(name, "silent")):
                self._effects += effects
                yield self._now
