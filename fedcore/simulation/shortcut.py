"""Sums without messages or masks. The server is the real one, and gets what the protocol would have opened."""

from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import replace

import torch

from fedcore.aggregation import robust
from fedcore.engine import memory
from fedcore.engine import messages as m
from fedcore.engine.effects import Work
from fedcore.engine.plan import Plan
from fedcore.engine.state import ClientState
from fedcore.privacy.noise import Noise
from fedcore.secagg.grid import Sum
from fedcore.simulation.attendance import Attendance
from fedcore.simulation.entropy import simulated_entropy
from fedcore.simulation.shard import Partial
from fedcore.storage.runs import Traffic

Perform = Callable[[Work, list[str], Mapping[str, ClientState]], Partial]


class Shortcut:
    def __init__(
        self,
        plan: Plan,
        perform: Perform,
        states: MutableMapping[str, ClientState],
        traffic: Traffic,
        complain: Callable[[str, Exception], None],
    ) -> None:
        self._plan, self._job, self._perform = plan, plan.job, perform
        self._states, self._traffic, self._complain = states, traffic, complain
        self._attendance = Attendance(plan, 0)

    def __call__(
        self, invite: m.Invite, invited: Sequence[str], missing: dict[str, str]
    ) -> tuple[Sum, tuple[str, ...], int]:
        tag = invite.tag
        task: m.Task = tag.sum  # type: ignore[assignment]
        if self._attendance.round != tag.round:
            self._attendance = Attendance(self._plan, tag.round)
        uploaders = self._attendance.uploaders(tag, invited)
        work = Work(task, tag.round, invite.model, invite.shared, None, None, invite.clip, tuning=invite.tuning)
        states = {name: self._settled(name, invite) for name in uploaders if name in self._states}
        total = self._perform(work, uploaders, states)
        for name, error in total.complaints:
            self._complain(name, error)
        self._count_traffic(invite, len(invited), len(uploaders) - len(total.failures))

        missing |= total.failures
        survivors, members = self._attendance.play(tag, invited, missing)
        self._states.update(total.states)
        return self._opened(tag, total, len(survivors), members), survivors, members

    def _settled(self, name: str, invite: m.Invite) -> ClientState:
        """A run resumed from rounds with real messages has receipts, which sums without any would leave outdated."""
        state = self._states[name]
        if state.next_memory or state.receipt:
            self._states[name] = state = replace(memory.settled(state, invite, name, secure=False), receipt=None)
        return state

    def _opened(self, tag: m.Tag, total: Partial, survivors: int, members: int) -> Sum:
        plan, values = self._plan, total.values
        if plan.is_robust(tag.sum):
            uploads = [total.singles[name] for name in sorted(total.singles)]
            return robust.combine(uploads, plan.layout(tag.sum).grid(members), self._job.aggregation)
        if plan.noise == "distributed":
            entropy = simulated_entropy(self._job, "shares", tag.round, tag.attempt)
            # A sum of Skellam variables is one, so a single draw stands for all the survivors' shares.
            values = plan.noisy[tag.sum].add_noise(values, Noise(entropy), plan.sharers(members) / survivors)
        elif tag.sum == "update":
            # Clients who train together change no buffer.
            values |= {name: torch.zeros(shape) for name, shape in plan.updates.shapes.items() if name not in values}
        return Sum(values, total.weight, saturated=0)

    def _count_traffic(self, invite: m.Invite, invited: int, survivors: int) -> None:
        """The tensors alone."""
        sent = [*invite.model.values(), *(tensor for part in invite.shared.values() for tensor in part.values())]
        self._traffic.bytes_down += invited * sum(tensor.nbytes for tensor in sent)
        self._traffic.bytes_up += survivors * 4 * self._plan.layout(invite.tag.sum).words(invited)
