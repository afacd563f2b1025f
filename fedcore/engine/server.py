"""The server: rounds, retries and the model."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, NoReturn

from torch import nn

from fedcore.aggregation import convergence
from fedcore.aggregation.weights import Weights, snapshot
from fedcore.api.errors import FedcoreError, InputError, RunError
from fedcore.api.job import cohort_size
from fedcore.engine import cohorts, folding, stopping
from fedcore.engine import messages as m
from fedcore.engine.attempts import Attempts, Group
from fedcore.engine.effects import Notice, RoundEnded, RunEnded
from fedcore.engine.exchange import Script
from fedcore.engine.plan import Plan
from fedcore.engine.state import Record, ServerState
from fedcore.engine.sums import FellShort, Garbled, Opened
from fedcore.secagg.unmask import UnmaskingFailed


def first_state(plan: Plan, trained: nn.Module | None = None, *, copy: bool = True) -> ServerState:
    """Call it before `plan.model` is used. `trained` is the model that a job is to evaluate, or to start from.

    A server that never trains on `plan.model` can spare the copy.
    """
    if plan.job.task == "evaluate" and trained is None:
        raise InputError('task: "evaluate" needs a trained model.\nRun `fedcore evaluate RUN JOB` instead.')
    weights = plan.weights if trained is None else Weights.of(trained)
    model = snapshot(weights.shared) if copy else {name: tensor.detach() for name, tensor in weights.shared.items()}
    return ServerState(model=model, strategy={}, record=Record(round=0))


class Server(Attempts):
    """Carries on from any state that it has asked to have saved."""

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
            if task == "update":
                self._note_taken()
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
        if state.derivatives:
            self._change(optimum=convergence.optimum(state.derivatives))
        self.state = stopping.watch(self._job, self.state, record)
        yield RoundEnded(record, self.state)

    def _note_taken(self) -> None:
        attempt = self.state.attempt if self.state.record.status == "updated" else 0
        if attempt != 1 and self._plan.keeps_memory and self._plan.secure:
            self._change(taken=(*self.state.taken, (self._round, attempt)))

    def _is_spent(self) -> bool:
        if not self.state.turns:
            return False
        able = (self.state.turns.get(name, 0) < self._plan.turns or self.is_engaged(name) for name in self._roster)
        return sum(islice(filter(None, able), self._plan.smallest)) < self._plan.smallest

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
        # Training waits for an evaluation, and the same few idle clients would only be asked again.
        is_passing = self._job.cohort.asynchronous and task != "update" and group is None
        for retries_left in reversed(range(1 if is_passing else self._job.cohort.retries + 1)):
            self._sums.missing.clear()
            self._sums.asked_to_upload.clear()
            try:
                opened = yield from self._attempt(task, group)
            except FellShort as short:
                problem = f"{self._place(task)} fell short{self._absences()}: {short}"
                self._missed |= self._sums.missing.keys()
                self._buffer.release(self._sums.missing)
                if self._plan.uploads_once(task):
                    self._buffer.release(self._sums.asked_to_upload)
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
        elif task == "convergence":
            sums = self.state.derivatives
            self._change(derivatives={name: value + sums.get(name, 0.0) for name, value in total.values.items()})
        else:
            noises = self._plan.noises(opened.members, len(survivors))
            self.state = folding.with_survey(self.state, total, len(survivors), noises)

    def _start_over(self, problem: str) -> NoReturn:
        # Clients help to unmask a sum once, so a resumed run might ask in vain.
        raise RunError(f"{problem}\nBring more clients back, or lower cohort.min_size, and start a new run.")

    def _note(self, **fields: Any) -> None:
        self._change(record=replace(self.state.record, **fields))

    def _place(self, task: m.Task) -> str:
        places = {"statistics": "The sum of statistics", "evaluation": f"The evaluation of round {self._round}"}
        places["convergence"] = "The check of convergence"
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
