"""The client: it does the work that the job plans, once, and lets it out only into a sum that is safe."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from fedcore.aggregation import robust
from fedcore.aggregation.weights import outline
from fedcore.api.randomness import Entropy, expand
from fedcore.engine import messages as m
from fedcore.engine.effects import Answer, Charge, ClientEffect, Notice, Release, SaveClient, Work
from fedcore.engine.plan import Plan
from fedcore.engine.state import ClientState, Outcome
from fedcore.privacy.noise import Noise
from fedcore.secagg.grid import Grid
from fedcore.secagg.keys import Identity, Roster
from fedcore.secagg.member import Member, Violation
from fedcore.secagg.ring import Vector


class _SitOut(Exception):
    """The request is not hostile, but the client cannot answer it."""

    def __init__(self, reason: m.Reason) -> None:
        self.reason = reason


@dataclass
class _Sum:
    """The one sum that the client is in. Its secrets are never saved."""

    tag: m.Tag
    grid: Grid
    member: Member
    answered: dict[type, tuple[m.Request, m.Reply | None]] = field(default_factory=dict)


class Client:
    def __init__(
        self,
        plan: Plan,
        run: bytes,
        name: str,
        identity: Identity,
        roster: Roster,
        entropy: Entropy,
        state: ClientState,
    ) -> None:
        self.state = state
        self._plan, self._run, self._entropy = plan, run, entropy
        self._name, self._identity, self._roster = name, identity, roster
        self._outcome = state.outcome
        self._invited: tuple[m.Tag, bytes] | None = None
        self._working: tuple[Work, m.Invite, bytes] | None = None
        self._sum: _Sum | None = None
        self._sent_plain: set[m.Seal] = set()

    def receive(self, request: m.Request) -> list[ClientEffect]:
        """Any request may come twice or late. While `Work` is under way, call nothing but `finish`."""
        try:
            if request.tag.run != self._run:
                raise Violation("it is about another job or run")
            if isinstance(request, m.Invite):
                return self._consider(request)
            return self._step(request)
        except _SitOut as sit_out:
            return [Answer(m.Decline(request.tag, sit_out.reason))]
        except Violation as violation:
            if self._sum and self._sum.tag == request.tag:
                self._sum = None
            notice = Notice(f"Refused the server's request in round {request.tag.round}: {violation}.")
            return [notice, Answer(m.Decline(request.tag, "refused"))]

    def finish(self, outcome: Outcome) -> list[ClientEffect]:
        """Takes the result of the last `Work`."""
        assert self._working is not None
        (work, invite, inputs), self._working = self._working, None
        effects: list[ClientEffect] = []
        # Charge first: a crash may waste budget, but can never release for free.
        is_new = (work.round, work.task) != (self.state.round, self.state.task)
        if (budget := self._plan.budget) and is_new:
            if self.state.count is None and outcome.count is not None:
                effects.append(Charge(0, "count", budget.count))
                self._change(count=outcome.count)
            effects.append(Charge(work.round, work.task, budget.cost(work.task)))
        if is_new and work.task == "update":
            self._change(turns=self.state.turns + 1)
        if work.round != self.state.round:
            self._change(sealed=(0, 0), opened=())
        if outcome.memory is not None:
            self._change(next_memory=outcome.memory, next_memory_round=work.round)
        self._outcome = replace(outcome, memory=None)
        kept = self._outcome if self._plan.noise == "local" else None
        self._change(round=work.round, task=work.task, inputs=inputs, outcome=kept)
        return [*effects, SaveClient(self.state), self._report(invite, self._outcome)]

    def end_round(self) -> ClientState:
        """Lets go of what only a retry could need. Under DP the client then sits out any retry of its last task."""
        self._outcome = self._invited = self._sum = None
        self._change(outcome=None)
        return self.state

    def _consider(self, invite: m.Invite) -> list[ClientEffect]:
        tag, state = invite.tag, self.state
        tasks = self._plan.tasks(tag.round)
        if tag.sum == "scale" or tag.sum not in tasks:
            raise Violation(f"the job plans no {tag.sum} then")
        asked, done = (tag.round, m.TASKS.index(tag.sum)), (state.round, m.TASKS.index(state.task))
        overtaken = self._invited and asked == done and tag.attempt < self._invited[0].attempt
        if asked < done or overtaken:
            raise _SitOut("lost_place")
        if invite.frozen != self._plan.frozen or outline(invite.model) != outline(self._plan.weights.shared):
            raise _SitOut("other_model")

        inputs = m.hash_inputs(invite)
        if asked == done:
            if inputs != state.inputs:
                raise Violation("a retry came with a different model")
            if self._plan.noise == "distributed" and tag.sum in state.opened:
                raise _SitOut("spent")
            if self._outcome is not None and (self._plan.budget or not self._outcome.failure):
                return [self._report(invite, self._outcome)]
            if self._plan.noise == "local":
                raise _SitOut("lost_place")
        elif tag.sum == "update" and state.turns >= self._plan.turns:
            raise _SitOut("spent")
        elif state.next_memory is not None:
            counted = invite.counted.get(self._name) == state.next_memory_round
            self._change(memory=state.next_memory if counted else state.memory, next_memory=None)

        self._outcome = self._invited = self._sum = None
        self._sent_plain.clear()
        work = Work(tag.sum, tag.round, invite.model, invite.shared, self.state.memory, state.count, invite.clip)
        self._working = (work, invite, inputs)
        return [work]

    def _report(self, invite: m.Invite, outcome: Outcome) -> Answer:
        if outcome.failure:
            return Answer(m.Decline(invite.tag, outcome.failure))
        self._invited = (invite.tag, m.hash_sent(invite, self.state.inputs))
        return Answer(m.Ready(invite.tag))

    def _step(self, request: m.Request) -> list[ClientEffect]:
        current = self._sum if self._sum and self._sum.tag == request.tag else None
        if current is None:
            if isinstance(request, m.Seal):
                return self._join(request)
            raise _SitOut("lost_place")
        if type(request) in current.answered:
            first, answer = current.answered[type(request)]
            if request != first:
                raise Violation(f"it asked again with a different {type(request).__name__}")
            return [Answer(answer)] if answer else []

        effects: list[ClientEffect] = []
        tag, member = request.tag, current.member
        reply: m.Reply
        match request:
            case m.Peers():
                reply = m.Shares(tag, member.share(request.keys))
            case m.Inbox():
                vector = self._encode(tag, current.grid)
                member.mask(request.shares, vector, request.absent)
                reply = _upload(tag, vector)
                if self._plan.noise == "distributed":
                    # The server could open this sum without this client's help, and then a second with other peers
                    # and their fresh noise. So the upload itself is the one look.
                    self._change(opened=(*self.state.opened, tag.sum))
                    effects.append(SaveClient(self.state))
                effects.append(_release(tag, current.grid))
            case m.Survivors():
                reply = m.Confirmation(tag, member.confirm(request.names))
            case m.Unmask():
                reply = m.Reveal(tag, member.reveal(request.confirmations))
                # Record first: after a crash the client must still know that this sum has had its one look.
                self._change(opened=(*self.state.opened, tag.sum))
                effects.append(SaveClient(self.state))
        # The server has moved past the earlier stages, so their replies, the upload above all, need not be kept.
        current.answered = {kind: (asked, None) for kind, (asked, _) in current.answered.items()}
        current.answered[type(request)] = (request, reply)
        return [*effects, Answer(reply)]

    def _join(self, seal: m.Seal) -> list[ClientEffect]:
        tag, members = seal.tag, seal.members
        if self._invited is None or (tag.round, tag.attempt) != (self._invited[0].round, self._invited[0].attempt):
            raise _SitOut("lost_place")
        invited, sent = self._invited
        if tag.sum != invited.sum and not (tag.sum == "scale" and self._plan.layout(invited.sum).scaled):
            raise Violation(f"the job plans no {tag.sum} then")
        if self._name not in members or list(members) != sorted(self._roster.keys() & members):
            raise Violation("the cohort leaves out this client, or has a member twice or from outside the roster")
        if len(members) < self._plan.smallest:
            raise Violation(f"the cohort has {len(members)} members, and the job promises {self._plan.smallest}")
        if len(seal.exponents) != len(self._plan.layout(tag.sum).scaled):
            raise Violation("the grid does not fit the model")
        manifest = self._plan.manifest(seal, sent)
        if not self._plan.secure:
            release = [] if seal in self._sent_plain else [_release(tag, manifest.grid)]
            self._sent_plain.add(seal)
            return [*release, Answer(_upload(tag, self._encode(tag, manifest.grid)))]

        place = (tag.attempt, int(tag.sum != "scale"))
        if place <= self.state.sealed:
            raise _SitOut("lost_place")
        if tag.sum in self.state.opened:
            raise Violation(f"this client has already helped to unmask the round's {tag.sum}")
        self._change(sealed=place)
        member = Member(self._name, self._identity, self._roster, manifest, self._entropy)
        reply = m.Keys(tag, member.advertise())
        self._sum = _Sum(tag, manifest.grid, member, {m.Seal: (seal, reply)})
        return [SaveClient(self.state), Answer(reply)]

    def _encode(self, tag: m.Tag, grid: Grid) -> Vector:
        assert self._outcome is not None
        values, weight = self._outcome.values, self._outcome.weight
        if self._plan.is_robust(tag.sum):
            return robust.pack(values, grid)
        if noisy := self._plan.noisy.get(tag.sum):
            values = noisy.to_grid(values)
            if self._plan.noise == "distributed":
                noise = Noise(expand(self._outcome.noise_key))
                values = noisy.add_noise(values, noise, self._plan.sharers(grid.members))
        if tag.sum != "scale":
            return grid.encode(values, weight)
        # Were the weights summed here too, the two totals would differ by that of a client who left between the sums.
        peaks = self._plan.updates.layout.magnitudes(values)
        return grid.encode({name: weight * peak for name, peak in peaks.items()}, 1.0)

    def _change(self, **fields: Any) -> None:
        self.state = replace(self.state, **fields)


def _release(tag: m.Tag, grid: Grid) -> Release:
    return Release(tag.round, tag.sum, sum(slot.size for slot in grid.slots), grid.members)


def _upload(tag: m.Tag, vector: Vector) -> m.Upload:
    return m.Upload(tag, torch.from_numpy(vector.words().view(np.int32)))
