"""The client: it does the work that the job plans, once, and lets it out only into a sum that is safe."""

from dataclasses import dataclass, field, replace
from typing import Any

from fedcore.aggregation.weights import outline
from fedcore.api.randomness import Entropy
from fedcore.engine import memory, seals, uploads
from fedcore.engine import messages as m
from fedcore.engine.downloads import Version, catch_up
from fedcore.engine.effects import Answer, Charge, ClientEffect, KeepModel, Notice, Release, SaveClient, Work
from fedcore.engine.plan import Plan
from fedcore.engine.state import ClientState, Memory, Outcome, Receipt
from fedcore.secagg.grid import Grid
from fedcore.secagg.keys import Identity, Roster
from fedcore.secagg.manifest import Manifest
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
    manifest: Manifest
    member: Member
    answered: dict[type, tuple[m.Request, m.Reply | None]] = field(default_factory=dict)


def _fits(plan: Plan, state: ClientState) -> bool:
    """Whether a result that was kept for a retry has today's layout. An earlier release's may have other bins."""
    survey, values = plan.surveys.get(state.task), state.outcome.values if state.outcome else {}
    return survey is None or all(len(values[name]) == spec.size for name, spec in survey.sums.items() if name in values)


class Client:
    """An `Invite` leads to `Work`, and then `Ready`. A `Seal` puts that work into a sum, whose stages follow."""

    def __init__(
        self,
        plan: Plan,
        run: bytes,
        name: str,
        identity: Identity,
        roster: Roster,
        entropy: Entropy,
        state: ClientState,
        held: Version | None = None,
    ) -> None:
        """`held` is the last model that the client kept, or else the job's first. An open `roster` may grow."""
        self.state, self.held = state, held
        self._plan, self._run, self._entropy = plan, run, entropy
        self._name, self._identity, self._roster = name, identity, roster
        self._outcome = state.outcome if _fits(plan, state) else None
        self._memory: Memory | None = None
        """That of `_outcome`, if the work was done again after an upload."""
        self._invited: seals.Invited | None = None
        self._working: tuple[Work, m.Invite, bytes] | None = None
        self._sum: _Sum | None = None
        self._sent_plain: set[m.Seal] = set()
        self._scaled_in: tuple[int, int] | None = None
        """The round and attempt whose scale sum holds this client's magnitudes."""

    def receive(self, request: m.Request) -> list[ClientEffect]:
        """Any request may come twice or late. While `Work` is under way, call nothing but `finish`."""
        try:
            if request.tag.run != self._run:
                raise Violation("it is about another job or run")
            if isinstance(request, m.Invite):
                return self._download(request) if self._plan.keeps_model else self._consider(request)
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
            self._change(opened=())
        if self.state.next_receipt:
            # The earlier upload may yet be counted, so its memory stays until another upload replaces it.
            self._memory = outcome.memory
        elif work.task == "update":
            self._change(next_memory=outcome.memory, next_memory_round=work.round)
        self._outcome = replace(outcome, memory=None)
        to_resend = self._outcome if self._plan.noise == "local" else None
        self._change(round=work.round, task=work.task, inputs=inputs, outcome=to_resend)
        return [*effects, SaveClient(self.state), self._ready(invite, self._outcome)]

    def end_round(self) -> ClientState:
        """Lets go of what only a retry could need. Under DP the client then sits out any retry of its last task."""
        self._outcome = self._memory = self._invited = self._sum = None
        self._change(outcome=None)
        return self.state

    def _download(self, invite: m.Invite) -> list[ClientEffect]:
        version = catch_up(self._plan, self.held, invite)
        if version is None:
            return [Answer(m.Lacks(invite.tag, self.held.digest if self.held and not invite.patches else b""))]
        effects = self._consider(replace(invite, model=version.model, patches=()))
        is_new, self.held = version is not self.held, version
        return [KeepModel(version), *effects] if is_new else effects

    def _consider(self, invite: m.Invite) -> list[ClientEffect]:
        tag, state = invite.tag, self.state
        tasks = self._plan.tasks(tag.round)
        if tag.sum == "scale" or tag.sum not in tasks:
            raise Violation(f"the job plans no {tag.sum} then")
        asked, done = (tag.round, m.TASKS.index(tag.sum)), (state.round, m.TASKS.index(state.task))
        overtaken = self._invited and asked == done and tag.attempt < self._invited.tag.attempt
        if asked < done or overtaken:
            raise _SitOut("lost_place")
        if invite.frozen != self._plan.frozen or outline(invite.model) != outline(self._plan.weights.shared):
            raise _SitOut("other_model")
        if tag.sum == "update" and not self._plan.updates.sketch.fits(invite.bases):
            raise Violation("the bases do not fit the model")

        inputs = m.hash_inputs(invite)
        if asked == done:
            if inputs != state.inputs:
                raise Violation("a retry came with a different model")
            if self._plan.uploads_once(tag.sum) and tag.sum in state.opened:
                raise _SitOut("spent")
            if self._outcome is not None and (self._plan.budget or not self._outcome.failure):
                return [self._ready(invite, self._outcome)]
            if self._plan.noise == "local":
                raise _SitOut("lost_place")
        elif tag.sum == "update" and state.turns >= self._plan.turns:
            raise _SitOut("spent")
        elif self._plan.keeps_memory:
            self.state = memory.settled(state, invite, self._name, self._plan.secure)

        self._outcome = self._memory = self._invited = self._sum = None
        self._sent_plain.clear()
        kept = self.state.memory
        work = Work(
            tag.sum, tag.round, invite.model, invite.shared, kept, state.count, invite.clip, invite.bases, invite.tuning
        )
        self._working = (work, invite, inputs)
        return [work]

    def _ready(self, invite: m.Invite, outcome: Outcome) -> Answer:
        if outcome.failure:
            return Answer(m.Decline(invite.tag, outcome.failure))
        sent = b"" if self._plan.is_asynchronous(invite.tag.sum) else m.hash_sent(invite, self.state.inputs)
        self._invited = seals.Invited(replace(invite, model={}, shared={}), sent, outcome.blocks)
        return Answer(m.Ready(invite.tag, outcome.blocks))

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
        tag, member, before = request.tag, current.member, self.state
        reply: m.Reply
        match request:
            case m.Peers():
                reply = m.Shares(tag, member.share(request.keys))
            case m.Inbox():
                grid = current.manifest.grid
                vector = self._encode(tag, current.manifest)
                member.mask(request.shares, vector, request.absent)
                reply = _upload(tag, grid, vector)
                self._keep_receipt(tag, member.maskers, len(member.maskers) - current.manifest.threshold)
                if self._plan.uploads_once(tag.sum):
                    # The server could open this sum without this client's help, and then a second with other peers.
                    # So the upload itself is the one look.
                    self._change(opened=(*self.state.opened, tag.sum))
                effects += [*self._saved_since(before), self._release(tag, grid)]
            case m.Survivors():
                reply = m.Confirmation(tag, member.confirm(request.names))
                self._keep_receipt(tag, request.names, 0, is_signed=True)
                effects += self._saved_since(before)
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
        if self._invited is None or not seals.follows(self._plan, seal.tag, self._invited.tag):
            raise _SitOut("lost_place")
        plan, invited = self._plan, self._invited
        if self._is_reserved(seal.tag):
            invited = replace(invited, sent=m.hash_reserved(invited.sent))
        manifest = seals.checked(plan, seal, invited, self._name, self._roster)
        # Asynchronous members have each had an invitation of their own, so there is none for all to vouch for.
        if self.state.receipt and not plan.job.cohort.asynchronous:
            memory.check(self.state.receipt, invited.invite, self._name, seal.members)
        return self._advertise(seal, manifest) if plan.secure else self._upload_plain(seal, manifest)

    def _upload_plain(self, seal: m.Seal, manifest: Manifest) -> list[ClientEffect]:
        release = [] if seal in self._sent_plain else [self._release(seal.tag, manifest.grid)]
        self._sent_plain.add(seal)
        before, upload = self.state, _upload(seal.tag, manifest.grid, self._encode(seal.tag, manifest))
        return [*self._saved_since(before), *release, Answer(upload)]

    def _advertise(self, seal: m.Seal, manifest: Manifest) -> list[ClientEffect]:
        tag = seal.tag
        place = (tag.round, tag.attempt, int(tag.sum != "scale"))
        if place <= self.state.sealed:
            raise _SitOut("lost_place")
        if tag.sum in self.state.opened:
            # After a restart or a late message even an honest server may not know this.
            if self._plan.is_asynchronous(tag.sum) or self._plan.blocks:
                raise _SitOut("spent" if self._plan.uploads_once(tag.sum) else "lost_place")
            raise Violation(f"this client has already helped to unmask the round's {tag.sum}")
        self._change(sealed=place)
        member = Member(self._name, self._identity, self._roster, manifest, self._entropy)
        reply = m.Keys(tag, member.advertise())
        self._sum = _Sum(tag, manifest, member, {m.Seal: (seal, reply)})
        return [SaveClient(self.state), Answer(reply)]

    def _encode(self, tag: m.Tag, manifest: Manifest) -> Vector:
        assert self._outcome is not None and self._invited is not None
        plan, grid = self._plan, manifest.grid
        blocks = manifest.blocks[manifest.points[self._name] - 1] if manifest.blocks else ()
        outcome = uploads.as_sealed(plan, self._outcome, tag.round - self.state.round, blocks)
        vector = uploads.encode(plan, tag.sum, grid, outcome, self._is_reserved(tag))
        if tag.sum == "scale":
            self._scaled_in = (tag.round, tag.attempt)
        elif kept := self._memory or self.state.next_memory:
            if plan.layout(tag.sum).packed:
                kept = replace(kept, rounding=uploads.rounding(plan, grid, outcome, vector, self._invited.invite.bases))
            if kept is not self.state.next_memory:
                self._change(next_memory=kept)
        return vector

    def _is_reserved(self, tag: m.Tag) -> bool:
        return self._scaled_in == (tag.round, tag.attempt) and bool(self._plan.layout(tag.sum).packed)

    def _keep_receipt(self, tag: m.Tag, names: tuple[str, ...], may_drop: int, is_signed: bool = False) -> None:
        if tag.sum == "update" and self._plan.keeps_memory:
            self._change(next_receipt=Receipt(tag.round, tag.attempt, names, may_drop, is_signed))

    def _release(self, tag: m.Tag, grid: Grid) -> Release:
        return Release(self.state.round, tag.sum, sum(slot.size for slot in grid.slots), grid.members)

    def _saved_since(self, before: ClientState) -> list[ClientEffect]:
        return [] if self.state is before else [SaveClient(self.state)]

    def _change(self, **fields: Any) -> None:
        self.state = replace(self.state, **fields)


def _upload(tag: m.Tag, grid: Grid, vector: Vector) -> m.Upload:
    return m.Upload(tag, m.as_tensor(grid.pack(vector.words())))
