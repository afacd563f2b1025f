"""The server: rounds, retries and the model."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from itertools import count
from typing import Any, NoReturn

from torch import nn

from fedcore.aggregation import hooks
from fedcore.aggregation.blocks import Held
from fedcore.aggregation.layout import MAGNITUDES
from fedcore.aggregation.weights import Weights, snapshot
from fedcore.api.errors import FedcoreError, InputError, RunError
from fedcore.api.job import cohort_size
from fedcore.api.randomness import Entropy
from fedcore.engine import cohorts, folding, stopping
from fedcore.engine import messages as m
from fedcore.engine.buffer import Buffer
from fedcore.engine.downloads import Downloads
from fedcore.engine.effects import Notice, RoundEnded, RunEnded, SaveServer, ServerEffect
from fedcore.engine.exchange import Exchange, Pause, Script
from fedcore.engine.plan import Plan
from fedcore.engine.state import MaskedSum, Record, ServerState
from fedcore.engine.sums import FellShort, Garbled, Opened, Sums, require
from fedcore.secagg.grid import Sum
from fedcore.secagg.keys import Roster
from fedcore.secagg.unmask import UnmaskingFailed

Shortcut = Callable[[m.Invite, Sequence[str], dict[str, str]], tuple[Sum, tuple[str, ...], int]]
"""Does a whole attempt at once, as `Server._attempt` would, and notes in the dict why any client fell out."""

Group = Sequence[str] | None
"""The clients for a task: None for a sample, and none for whoever of an open cohort is there."""

Members = dict[str, Held]
"""A cohort, sorted, with any blocks that each has trained."""

_LARGEST_OPEN_GROUP = 200


def first_state(plan: Plan, trained: nn.Module | None = None, *, copy: bool = True) -> ServerState:
    """Call it before `plan.model` is used. `trained` is the model that a job is to evaluate, or to start from.

    A server that never trains on `plan.model` can spare the copy.
    """
    if plan.job.task == "evaluate" and trained is None:
        raise InputError('task: "evaluate" needs a trained model.\nRun `fedcore evaluate RUN JOB` instead.')
    weights = plan.weights if trained is None else Weights.of(trained)
    model = snapshot(weights.shared) if copy else {name: tensor.detach() for name, tensor in weights.shared.items()}
    return ServerState(model=model, strategy={}, record=Record(round=0))


class Server(Exchange):
    """Carries on from any state that it has asked to have saved."""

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

    def _run(self) -> Script[None]:
        try:
            while not stopping.is_over(self._job, self.state):
                if self._round and not (self.state.attempt or self.state.done) and self._is_spent():
                    yield Notice(f"Training stops after round {self._round - 1}: the clients' budgets are spent.")
                    # What is left is the last round's evaluation, which has been paid for.
                    self._change(record=Record(self._job.rounds, status="spent"), done=1)
                yield from self._play_round()
            if self._plan.trains and not self.state.updates:
                raise RunError("Every round was skipped, so nothing was learnt.\nSee above which clients fell out.")
        except FedcoreError as error:
            yield RunEnded(str(error))
        else:
            yield RunEnded()

    def _play_round(self) -> Script[None]:
        for task, group in self._schedule()[self.state.done :]:
            yield from self._try_until_opened(task, group)
            self._buffer.release_sealed()
            self._change(done=self.state.done + 1, masked=None)
        if self._round == 0:
            if self.state.done and not self.state.surveyed_clients:
                self._start_over("The statistics that the model needs could not be summed.")
            self.state = folding.prepared(self._plan, self.state)
        elif self.state.surveyed_clients:
            self.state = folding.scored(self._plan, self.state)
        elif not self._plan.trains:
            self._start_over("The sums could not be opened.")
        record, state = replace(self.state.record, epsilon=self._plan.epsilon(self._round)), self.state
        self.state = state.next_round()
        if record.test_clients and (record.test_rows or self._plan.budget):
            self._change(totals=state.surveyed, totals_noises=state.surveyed_noises)
        self.state = stopping.watch(self._job, self.state, record)
        yield RoundEnded(record, self.state)

    def _is_spent(self) -> bool:
        if not self.state.turns:
            return False
        able = (self.state.turns.get(name, 0) < self._plan.turns or self.is_engaged(name) for name in self._roster)
        return sum(able) < self._plan.smallest

    def _has_no_reserves(self) -> bool:
        """Whether a round fell short because all who could have stood in for the missing are out of turns."""
        called, turns = set(self.state.called), self.state.turns
        others = [turns.get(name, 0) for name in self._clients if name not in called]
        return bool(others) and min(others) >= self._plan.turns and not self._has_diverged()

    def _schedule(self) -> list[tuple[m.Task, Group]]:
        if self._round == 0 and self._job.start and not (self._job.privacy and self._job.privacy.is_pooled_gradient):
            return []  # An earlier model has its scale already.
        groups: Sequence[Group] = [None]
        if self._round in (0, self._job.rounds):
            groups = [()] if self._job.cohort.open else cohorts.groups(self._job, self._clients)
        tasks = self._plan.tasks(self._round)
        return [(task, group) for task in tasks for group in ([None] if task == "update" else groups)]

    def _try_until_opened(self, task: m.Task, group: Group) -> Script[None]:
        self._missed.clear()
        if group is not None:
            self._buffer.release(list(self._buffer.engaged))
        for retries_left in reversed(range(self._job.cohort.retries + 1)):
            self._sums.missing.clear()
            try:
                opened = yield from self._attempt(task, group)
            except FellShort as short:
                problem = f"{self._place(task)} fell short{self._absences()}: {short}"
                self._missed |= self._sums.missing.keys()
                self._buffer.release(self._sums.missing)
                if self._plan.uploads_once(task):
                    self._buffer.release_sealed()
                if "spent" in self._sums.missing.values():
                    yield Notice(f"{problem}. It is skipped, as those clients may not send it again.")
                    return
                # A client computes the same numbers again, so only other clients could end a divergence.
                if retries_left and not (self._has_diverged() and self._calls_everyone(group)):
                    self._note(retries=self.state.record.retries + (task == "update"))
                    yield Notice(f"{problem}. Trying again.")
                    continue
                if task == "update" and self._has_no_reserves():
                    yield Notice(f"{problem}. It is skipped, as the other clients' budgets are spent.")
                    return
                if task == "update":
                    raise RunError(f"{problem}.\n{self._advice()}") from None
                yield Notice(f"{problem}. Going on without it.")
            except (UnmaskingFailed, Garbled) as failure:
                yield Notice(f"{self._place(task)} is skipped: {failure}.")
            else:
                yield from self._take(task, opened)
            return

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

        if self._plan.layout(task).scaled and self.state.bounds is None:
            opened = yield from self._sum("scale", members, sent)
            members = {name: members[name] for name in opened.present}
            self._keep_scale(opened)
            yield SaveServer(self.state)
        return (yield from self._sum(task, members, sent))

    def _await_clients(self) -> Script[None]:
        pause = Pause(self._job.cohort.timeout)
        needed = self._plan.blocks.fewest if self._plan.blocks else self._plan.smallest
        while self._job.cohort.open and len(self._clients) < needed and not pause.timed_out:
            yield pause

    def _call(self, task: m.Task, group: Group) -> Sequence[str]:
        if group is not None:
            return group or self._draw().sample(self._clients, _LARGEST_OPEN_GROUP)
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

    def _sum(self, name: m.SumName, members: Members, sent: bytes) -> Script[Opened]:
        plan, blocks = self._plan, tuple[Held, ...]()
        if plan.blocks and name in ("scale", "update"):
            assigned = plan.blocks.assign(members)
            self._sums.missing |= dict.fromkeys(members.keys() - assigned.keys(), "few_in_block")
            require(plan.blocks.fewest, assigned)
            members, blocks = assigned, tuple(assigned.values())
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
        last = self.state.counted if self._plan.keeps_memory else {}
        counted = {name: last[name] for name in invited if name in last}
        clip, bases = (self.state.clip, self.state.bases) if task == "update" else (None, {})
        model, digest = self.state.model, self._downloads.digest(self.state.model)
        return m.Invite(self._tag(task), model, shared, self._plan.frozen, counted, clip, bases, digest)

    def _keep_scale(self, opened: Opened) -> None:
        names, bounds = sorted(self._plan.updates.layout.scaled), opened.total.values[MAGNITUDES].tolist()
        self._change(bounds=dict(zip(names, bounds, strict=True)))

    def _take(self, task: m.Task, opened: Opened) -> Script[None]:
        survivors = opened.survivors
        total = folding.complete_noise(self._plan, task, opened.total, len(survivors), self._entropy)
        left_out = {name: reason for name, reason in sorted(self._sums.missing.items()) if name not in survivors}
        if left_out:
            yield Notice(f"{self._place(task)} went on{self._absences(left_out)}.")
        if total.saturated:
            self._note(saturated=self.state.record.saturated + total.saturated)
            yield Notice(f"{self._place(task)}: {total.saturated} clients scaled values down to fit the grid.")
        if not total.weight > 0:
            yield Notice(f"{self._place(task)} is skipped: the weights add up to nothing.")
        elif task == "update":
            state = folding.with_update(self._plan, self.state, total, survivors, len(self._roster), opened.blocks)
            self.state = self._downloads.publish(self.state.model, state)
            self._note(left_out=left_out)
        else:
            noises = self._plan.noises(opened.members, len(survivors))
            self.state = folding.with_survey(self.state, total, len(survivors), noises)

    def _start_over(self, problem: str) -> NoReturn:
        # Clients help to unmask a sum once, so a resumed run might ask in vain.
        raise RunError(f"{problem}\nBring more clients back, or lower cohort.min_size, and start a new run.")

    def _draw(self, wave: int = 0) -> cohorts.Draw:
        return cohorts.Draw(self._plan, self.state, wave)

    def _clients_but(self, names: Collection[str]) -> Sequence[str]:
        return [name for name in self._clients if name not in names] if names else self._clients

    def _tag(self, name: m.SumName) -> m.Tag:
        return m.Tag(self._id, self._round, self.state.attempt, name)

    def _change(self, **fields: Any) -> None:
        self.state = replace(self.state, **fields)

    def _note(self, **fields: Any) -> None:
        self._change(record=replace(self.state.record, **fields))

    def _place(self, task: m.Task) -> str:
        places = {"statistics": "The sum of statistics", "evaluation": f"The evaluation of round {self._round}"}
        return places.get(task, f"Round {self._round}") if self._plan.trains else f"The {task}"

    def _absences(self, missing: dict[str, str] | None = None) -> str:
        return m.describe_absences(missing or self._sums.missing)

    def _has_diverged(self) -> bool:
        return set(self._sums.missing.values()) - {"no_rows"} == {"not_finite"}

    def _calls_everyone(self, group: Group) -> bool:
        return group is not None or cohort_size(self._job, len(self._clients)) == len(self._clients)

    def _advice(self) -> str:
        if "not_finite" in self._sums.missing.values():
            return "Training has diverged: lower train.lr. If a client's log names a hook, correct that instead."
        if {"no_room", "few_in_block"} & set(self._sums.missing.values()):
            return "Raise blocks.memory or the clients' own limits, or lower train.batch_size."
        return "Bring more clients back, or lower cohort.min_size, and resume."
