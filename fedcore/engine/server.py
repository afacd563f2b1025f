"""The server: rounds, retries and the model."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NoReturn

from torch import nn

from fedcore.aggregation import hooks, survey
from fedcore.aggregation.layout import MAGNITUDES, exponents_for
from fedcore.aggregation.weights import Weights, snapshot
from fedcore.api.errors import FedcoreError, InputError, RunError
from fedcore.api.randomness import Entropy
from fedcore.engine import cohorts, folding, stopping
from fedcore.engine import messages as m
from fedcore.engine.effects import Notice, RoundEnded, RunEnded, SaveServer
from fedcore.engine.exchange import Exchange, Script
from fedcore.engine.plan import Plan
from fedcore.engine.state import MaskedSum, Record, ServerState
from fedcore.engine.sums import FellShort, Garbled, Sums
from fedcore.secagg.grid import Sum
from fedcore.secagg.keys import Roster
from fedcore.secagg.unmask import UnmaskingFailed

Shortcut = Callable[[m.Invite, Sequence[str], dict[str, str]], tuple[Sum, tuple[str, ...], int]]
"""Does a whole attempt at once, as `Server._attempt` would, and notes in the dict why any client fell out."""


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
        super().__init__(self._run(), plan.job.cohort.timeout)
        self.state = state
        self._plan, self._job, self._id = plan, plan.job, run
        self._clients = sorted(roster)
        self._sums, self._entropy, self._shortcut = Sums(roster), entropy, shortcut
        self._missed: set[str] = set()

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
            self._change(done=self.state.done + 1, masked=None)
        if self._round == 0:
            if self.state.done and not self.state.surveyed_clients:
                self._start_over("The statistics that the model needs could not be summed.")
            self.state = folding.prepared(self._plan, self.state)
        elif self.state.surveyed_clients:
            self._score()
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
        return sum(self.state.turns.get(name, 0) < self._plan.turns for name in self._clients) < self._plan.smallest

    def _has_no_reserves(self) -> bool:
        """Whether a round fell short because all who could have stood in for the missing are out of turns."""
        called, turns = set(self.state.called), self.state.turns
        others = [turns.get(name, 0) for name in self._clients if name not in called]
        return bool(others) and min(others) >= self._plan.turns and not self._has_diverged()

    def _schedule(self) -> list[tuple[m.Task, Sequence[str] | None]]:
        """The round's tasks, each with its clients, or with None for a sample."""
        if self._round == 0 and self._job.start and not (self._job.privacy and self._job.privacy.is_pooled_gradient):
            return []  # An earlier model has its scale already.
        everyone = self._round in (0, self._job.rounds)
        return [
            (task, group)
            for task in self._plan.tasks(self._round)
            for group in (cohorts.groups(self._job, self._clients) if everyone and task != "update" else [None])
        ]

    def _try_until_opened(self, task: m.Task, group: Sequence[str] | None) -> Script[None]:
        self._missed.clear()
        for retries_left in reversed(range(self._job.cohort.retries + 1)):
            self._sums.missing.clear()
            try:
                total, survivors, members = yield from self._attempt(task, group)
            except FellShort as short:
                problem = f"{self._place(task)} fell short{self._absences()}: {short}"
                self._missed |= self._sums.missing.keys()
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
                yield from self._take(task, total, survivors, members)
            return

    def _attempt(self, task: m.Task, group: Sequence[str] | None) -> Script[tuple[Sum, tuple[str, ...], int]]:
        """The sum, the clients in it, and the size of its sealed cohort."""
        if masked := self.state.masked:
            total, _ = yield from self._open(masked)
            if masked.manifest.sum != "scale":
                return total, masked.survivors, len(masked.manifest.members)
            self._keep_scale(total)

        self._change(attempt=self.state.attempt + 1)
        invited = group or self._call(task)
        yield SaveServer(self.state)
        invite = self._invite(task, invited)
        if self._shortcut:
            return self._shortcut(invite, invited, self._sums.missing)
        sent = m.hash_sent(invite, m.hash_inputs(invite)) if self._plan.secure else b""
        ready = yield from self._sums.ask(dict.fromkeys(invited, invite), m.Ready, self._plan.smallest, lambda *_: True)
        members, exponents = tuple(ready), tuple[int, ...]()

        if self._plan.layout(task).scaled:
            if self.state.bounds is None:
                total, _, members = yield from self._sum(m.Seal(self._tag("scale"), members, ()), sent)
                self._keep_scale(total)
                yield SaveServer(self.state)
            exponents = exponents_for(self.state.bounds or (), len(members))
        total, survivors, _ = yield from self._sum(m.Seal(invite.tag, members, exponents), sent)
        return total, survivors, len(members)

    def _call(self, task: m.Task) -> list[str]:
        state, job = self.state, self._job
        if task != "update":
            return cohorts.sample(job, self._clients, state)
        if self._plan.turns == job.rounds:
            return cohorts.select(job, self._clients, state)
        cohort = cohorts.in_turn(job, self._clients, state, self._missed)
        new = sorted(set(cohort) - set(state.called))
        self._change(
            turns=state.turns | {name: state.turns.get(name, 0) + 1 for name in new}, called=(*state.called, *new)
        )
        return cohort

    def _sum(self, seal: m.Seal, sent: bytes) -> Script[tuple[Sum, tuple[str, ...], tuple[str, ...]]]:
        """The sum, the clients in it, and the clients still present."""
        manifest = self._plan.manifest(seal, sent)
        if self._plan.is_robust(seal.tag.sum):
            total, survivors = yield from self._sums.robust(seal, manifest, self._job.aggregation)
            return total, survivors, survivors
        if not self._plan.secure:
            total, survivors = yield from self._sums.plain(seal, manifest)
            return total, survivors, survivors
        masked = yield from self._sums.mask(seal, manifest)
        self._change(masked=masked)
        yield SaveServer(self.state)
        total, present = yield from self._open(masked)
        return total, masked.survivors, present

    def _open(self, masked: MaskedSum) -> Script[tuple[Sum, tuple[str, ...]]]:
        opened = yield from self._sums.open(masked)
        self._change(masked=None)
        return opened

    def _invite(self, task: m.Task, invited: Sequence[str]) -> m.Invite:
        shared = hooks.share(self._job.strategy, self.state.strategy) if task == "update" else {}
        last = self.state.counted if self._plan.keeps_memory else {}
        counted = {name: last[name] for name in invited if name in last}
        clip = self.state.clip if task == "update" else None
        return m.Invite(self._tag(task), self.state.model, shared, self._plan.frozen, counted, clip)

    def _keep_scale(self, total: Sum) -> None:
        self._change(bounds=tuple(total.values[MAGNITUDES].tolist()))

    def _take(self, task: m.Task, total: Sum, survivors: tuple[str, ...], members: int) -> Script[None]:
        total = folding.complete_noise(self._plan, task, total, len(survivors), self._entropy)
        left_out = {name: reason for name, reason in sorted(self._sums.missing.items()) if name not in survivors}
        if left_out:
            yield Notice(f"{self._place(task)} went on{self._absences(left_out)}.")
        if total.saturated:
            self._note(saturated=self.state.record.saturated + total.saturated)
            yield Notice(f"{self._place(task)}: {total.saturated} clients scaled values down to fit the grid.")
        if not total.weight > 0:
            yield Notice(f"{self._place(task)} is skipped: the weights add up to nothing.")
        elif task == "update":
            self.state = folding.with_update(self._plan, self.state, total, survivors, len(self._clients))
            self._note(left_out=left_out)
        else:
            noises = self._plan.noises(members, len(survivors))
            self.state = folding.with_survey(self.state, total, len(survivors), noises)

    def _start_over(self, problem: str) -> NoReturn:
        # Clients help to unmask a sum once, so a resumed run might ask in vain.
        raise RunError(f"{problem}\nBring more clients back, or lower cohort.min_size, and start a new run.")

    def _score(self) -> None:
        metrics, values, clients = (
            self._plan.surveys[self._plan.closing],
            self.state.surveyed,
            self.state.surveyed_clients,
        )
        # A dishonest upload can make the count anything, and the record must still fit in a checkpoint.
        rows = min(max(round(float(values[survey.ROWS])), 0), 2**63 - 1)
        self._note(test_clients=clients, test_rows=rows)
        if not self._plan.trains:
            self._note(status="surveyed", clients=clients)
        if self._plan.closing == "evaluation" and (rows or self._plan.budget):
            scores = survey.summarize(self._job.app, metrics.totals(values, self.state.surveyed_noises))
            noise = survey.spread(self._job.app, metrics, values, self.state.surveyed_noises)
            self._note(metrics=scores, metrics_noise={name: noise[name] for name in scores if name in noise})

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

    def _calls_everyone(self, group: Sequence[str] | None) -> bool:
        return group is not None or (self._job.cohort.size or len(self._clients)) >= len(self._clients)

    def _advice(self) -> str:
        if "not_finite" in self._sums.missing.values():
            return "Training has diverged: lower train.lr. If a client's log names a hook, correct that instead."
        return "Bring more clients back, or lower cohort.min_size, and resume."
