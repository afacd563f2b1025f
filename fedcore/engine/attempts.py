"""One attempt at one of a round's tasks: calls a cohort, seals it, and opens its sums."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

from fedcore.aggregation import hooks
from fedcore.aggregation.blocks import Held
from fedcore.aggregation.layout import MAGNITUDES
from fedcore.api.job import cohort_size
from fedcore.api.randomness import Entropy
from fedcore.engine import cohorts
from fedcore.engine import messages as m
from fedcore.engine.buffer import Buffer
from fedcore.engine.downloads import Downloads
from fedcore.engine.effects import SaveServer, ServerEffect
from fedcore.engine.exchange import Exchange, Pause, Script
from fedcore.engine.plan import Plan
from fedcore.engine.state import MaskedSum, ServerState
from fedcore.engine.sums import Opened, Sums, require
from fedcore.secagg.grid import Sum
from fedcore.secagg.keys import Roster

Shortcut = Callable[[m.Invite, Sequence[str], dict[str, str]], tuple[Sum, tuple[str, ...], int]]
"""Does a whole attempt at once, as `Attempts._attempt` would, and notes in the dict why any client fell out."""

Group = Sequence[str] | None
"""The clients for a task: None for a sample, and none for whoever of an open cohort is there."""

Members = dict[str, Held]
"""A cohort, sorted, with any blocks that each has trained."""


class Attempts(Exchange, ABC):
    """The half of the server that talks to clients. `Server` decides what to attempt, and what to make of it."""

    def __init__(
        self,
        plan: Plan,
        run: bytes,
        roster: Roster,
        state: ServerState,
        entropy: Entropy | None = None,
        shortcut: Shortcut | None = None,
    ) -> None:
        """`entropy` is for central noise. A simulation's `shortcut` takes the place of every message."""
        super().__init__(self._run(), plan.job.cohort.timeout, Downloads(plan))
        self.state = state
        self._plan, self._job, self._id = plan, plan.job, run
        self._roster, self._clients = dict(roster), sorted(roster)
        self._sums, self._entropy, self._shortcut = Sums(self._roster), entropy, shortcut
        self._buffer = Buffer(plan, self._board)
        self._missed: set[str] = set()

    def attend(self, present: Roster) -> list[ServerEffect]:
        """For an open cohort, also before `start`: who can be called from now on, newcomers included."""
        self._roster |= present
        self._clients = sorted(present)
        return self._wake()

    def is_engaged(self, client: str) -> bool:
        """Whether an asynchronous round may yet take this client's work."""
        return client in self._buffer.engaged

    @property
    def _round(self) -> int:
        return self.state.record.round

    @abstractmethod
    def _run(self) -> Script[None]: ...

    def _attempt(self, task: m.Task, group: Group) -> Script[Opened]:
        if masked := self.state.masked:
            opened = yield from self._open(masked)
            if masked.manifest.sum != "scale":
                return opened
            self._keep_scale(opened)

        yield from self._await_clients()
        self._change(attempt=self.state.attempt + 1)
        if self._shortcut:
            invited = self._call(task, group)
            yield SaveServer(self.state)
            total, survivors, size = self._shortcut(self._invite(task, invited), invited, self._sums.missing)
            return Opened(total, survivors, survivors, size)
        members, sent = yield from (self._buffered() if self._plan.is_asynchronous(task) else self._ready(task, group))
        members = self._assigned(task, members)

        if self._plan.layout(task).scaled and self.state.bounds is None:
            opened = yield from self._sum("scale", members, sent)
            self._keep_scale(opened)
            yield SaveServer(self.state)
            # Nobody gets back a block that they gave up: the grid has no room for it, and few bits would wrap.
            members = self._assigned(task, {name: members[name] for name in opened.present})
            sent = m.hash_reserved(sent) if self._plan.layout(task).packed else sent
        return (yield from self._sum(task, members, sent))

    def _await_clients(self) -> Script[None]:
        pause = Pause(self._job.cohort.timeout)
        while self._job.cohort.open and len(self._clients) < self._plan.fewest_to_start and not pause.timed_out:
            yield pause

    def _call(self, task: m.Task, group: Group) -> Sequence[str]:
        if group is not None:
            return group or self._clients
        size = cohort_size(self._job, len(self._clients))
        if task != "update":
            return self._draw().sample(self._clients_but(self._buffer.engaged), size)
        cohort = self._draw().trainers(self._clients, size, self._missed)
        self.state = cohorts.with_turns(self._plan, self.state, cohort)
        return cohort

    def _ready(self, task: m.Task, group: Group) -> Script[tuple[Members, bytes]]:
        """Those who have done the work in time, and the hash of what they were all sent."""
        called, deadline = self._call(task, group), self._job.cohort.deadline if group is None else None
        spare: list[str] = []
        if deadline and task == "update":
            spare = self._draw(wave=1).trainers(self._clients_but(set(called)), len(called))
        invite = self._invite(task, [*called, *spare])
        blocks = self._plan.blocks if task == "update" else None

        def ask(names: Sequence[str]) -> Script[Members]:
            yield SaveServer(self.state)
            replies = yield from self._sums.ask(
                dict.fromkeys(names, invite),
                m.Ready,
                0,
                lambda _, ready: blocks.is_valid(ready.blocks) if blocks else not ready.blocks,
                deadline,
            )
            return {name: reply.blocks for name, reply in replies.items()}

        ready = yield from ask(called)
        if spare := self._draw(wave=2).sample(spare, len(called) - len(ready)):
            self.state = cohorts.with_turns(self._plan, self.state, spare)
            ready |= yield from ask(spare)
        require(self._plan.smallest, ready)
        return dict(sorted(ready.items())), m.hash_sent(invite, m.hash_inputs(invite)) if self._plan.secure else b""

    def _buffered(self) -> Script[tuple[Members, bytes]]:
        waves = count(1)

        def recruit(busy: Collection[str], places: int) -> Script[tuple[Sequence[str], m.Invite]]:
            names = self._draw(next(waves)).trainers(self._clients_but(busy), places)
            if (state := cohorts.with_turns(self._plan, self.state, names)) is not self.state:
                self.state = state
                yield SaveServer(state)
            return names, self._invite("update", names)

        yield SaveServer(self.state)
        cohort = yield from self._buffer.fill(self._round, len(self._clients), recruit, self._sums.missing)
        self._change(trained_in=cohort)
        return dict.fromkeys(cohort, ()), b""

    def _assigned(self, task: m.Task, members: Members) -> Members:
        """With only the blocks that each may add to, and without those who then have none."""
        if not (self._plan.blocks and task == "update"):
            return members
        assigned = self._plan.blocks.assign(members)
        self._sums.missing |= dict.fromkeys(members.keys() - assigned.keys(), "few_in_block")
        require(self._plan.blocks.fewest, assigned)
        return assigned

    def _sum(self, name: m.SumName, members: Members, sent: bytes) -> Script[Opened]:
        plan, blocks = self._plan, tuple(filter(None, members.values()))
        exponents = plan.layout(name, blocks).exponents(self.state.bounds or {}, len(members))
        seal = m.Seal(self._tag(name), tuple(members), exponents, blocks)
        manifest = plan.manifest(seal, sent)
        if plan.is_robust(name):
            return (yield from self._sums.robust(seal, manifest, self._job.aggregation))
        if not plan.secure:
            return (yield from self._sums.plain(seal, manifest))
        masked = yield from self._sums.mask(seal, manifest)
        self._change(masked=masked)
        yield SaveServer(self.state)
        return (yield from self._open(masked))

    def _open(self, masked: MaskedSum) -> Script[Opened]:
        opened = yield from self._sums.open(masked)
        self._change(masked=None)
        return opened

    def _invite(self, task: m.Task, invited: Sequence[str]) -> m.Invite:
        shared = hooks.share(self._job.strategy, self.state.strategy) if task == "update" else {}
        last, taken = (self.state.counted, self.state.taken) if self._plan.keeps_memory else ({}, ())
        counted = {name: last[name] for name in invited if name in last}
        clip, bases = (self.state.clip, self.state.bases) if task == "update" else (None, {})
        model, digest = self.state.model, self._downloads.digest(self.state.model)
        tag, frozen, tuning = self._tag(task), self._plan.frozen, self.state.tuning if task == "update" else None
        return m.Invite(tag, model, shared, frozen, counted, clip, bases, digest, taken=taken, tuning=tuning)

    def _keep_scale(self, opened: Opened) -> None:
        names, bounds = sorted(self._plan.updates.layout.scaled), opened.total.values[MAGNITUDES].tolist()
        self._change(bounds=dict(zip(names, bounds, strict=True)))

    def _draw(self, wave: int = 0) -> cohorts.Draw:
        return cohorts.Draw(self._plan, self.state, wave)

    def _clients_but(self, names: Collection[str]) -> Sequence[str]:
        return [name for name in self._clients if name not in names] if names else self._clients

    def _tag(self, name: m.SumName) -> m.Tag:
        return m.Tag(self._id, self._round, self.state.attempt, name)

    def _change(self, **fields: Any) -> None:
        self.state = replace(self.state, **fields)
