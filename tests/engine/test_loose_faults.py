"""Lost, repeated and reordered messages, timeouts and restarts, with compression, stale work, deadlines and blocks."""

from collections import Counter
from functools import cache
from itertools import product

import numpy as np
import torch

from fedcore import Job
from fedcore.aggregation.updates import delta_slot
from fedcore.api.randomness import derive_seed
from fedcore.engine import messages as m
from fedcore.engine.effects import Answer, Charge, Notice, Work
from fedcore.engine.plan import Plan
from fedcore.engine.state import Memory, Outcome
from tests.support.faults import run_with_faults
from tests.support.rig import SCALED, Exact, Rig, flat

SCHEDULES, ROUNDS = 3, 3
STALE = {"asynchronous": True, "size": 3, "max_staleness": 2}
KINDS = {
    "rank and bits": {"compression": {"rank": 1, "bits": 6}, "cohort": {"size": 4}},
    "asynchronous bits": {"compression": {"bits": 4}, "cohort": STALE},
    "asynchronous private": {"privacy": {"max_rounds": 2}, "cohort": STALE},
    "deadline": {"cohort": {"size": 3, "deadline": 5}},
    "blocks": {"blocks": {}, "compression": {"bits": 4}},
}


@cache
def plan_for(kind):
    return Plan(Job(rounds=ROUNDS, app=Exact(hidden=SCALED, test_fraction=0), **KINDS[kind]))


class Loose(Rig):
    """Notes, for each upload of an update, the work that it came from and what the client says it left out."""

    def __init__(self, plan, seed):
        super().__init__(plan, clients=9, seed=seed, weights=range(20, 110, 10))
        self.uploads = {}
        if plan.blocks:
            self.weights = dict.fromkeys(self.names, 1)

    def change(self, name, round):
        draw = np.random.default_rng(derive_seed(self.seed, name, round))
        return {key: torch.from_numpy(draw.normal(size=self.start[key].shape)) for key in sorted(self.start)}

    def outcome(self, name, work):
        plan, change, blocks = self.plan, self.change(name, work.round), ()
        if plan.blocks:
            blocks = (0, 1) if name in self.names[:5] else (1,)
            change = {key: change[key] for key in plan.blocks.tensors(blocks)}
        values, residual = plan.updates.compress({delta_slot(key): change[key] for key in change}, {}, work.bases)
        values |= {slot: torch.tensor(1.0) for slot in plan.updates.layout.wide}
        memory = Memory({"from": {"round": torch.tensor(work.round)}}, {}, residual=residual)
        memory = memory if plan.keeps_memory else None
        return Outcome(values, float(self.weights[name]), memory, 100.0 if plan.budget else None, blocks=blocks)

    def ask(self, name, request, crash_after=None):
        reply = super().ask(name, request, crash_after)
        if isinstance(reply, m.Upload) and reply.tag.sum == "update":
            self.uploads.setdefault((name, reply.tag), self.saved[name])
        return reply


def exact_model(state):
    return {key: tensor + state.unsent.get(key, 0) for key, tensor in state.model.items()}


def assert_right_sum(rig, before, after, record):
    """What the model gained, with what the clients keep for later, is the weighted mean of their discounted changes."""
    seals = [request for _, request in rig.sent if isinstance(request, m.Seal) and request.tag.sum == "update"]
    seal = [each for each in seals if each.tag.round == record.round][-1]
    states = {name: rig.uploads[name, seal.tag] for name in record.contributors}
    assigned = dict(zip(seal.members, seal.blocks, strict=False))
    for key in rig.start:
        names = [name for name in states if not assigned or key in rig.plan.blocks.tensors(assigned[name])]
        moved, slot = (after[key] - before[key]).numpy(), delta_slot(key)
        if not names:
            assert not moved.any()
            continue
        assert len(names) >= 3
        parts = []
        for name in names:
            state = states[name]
            kept = state.next_memory or Memory({}, {})
            shown = rig.change(name, state.round)[key] - kept.residual.get(slot, 0)
            parts.append((shown / (1 + record.round - state.round) - kept.rounding.get(slot, 0)).numpy())
        # Only packed tensors remember what was scaled away to fit an earlier attempt's grid.
        if not record.saturated or (rig.plan.updates.layout.packed and key in rig.plan.updates.large):
            expected = np.average(parts, axis=0, weights=[rig.weights[name] for name in names])
            np.testing.assert_allclose(moved, expected, atol=1e-5)
    return states


def assert_each_result_has_one_look(plan, effects):
    round, paid, tags = None, set(), {}
    for effect in effects:
        if isinstance(effect, Work):
            round = effect.round
        elif isinstance(effect, Charge):
            paid.add((effect.round, effect.purpose))
        elif isinstance(effect, Answer) and isinstance(reply := effect.reply, m.Upload | m.Reveal):
            assert not plan.budget or (round, "update") in paid
            if isinstance(reply, m.Reveal) or plan.blocks:
                assert tags.setdefault((round, reply.tag.sum, type(reply)), reply.tag) == reply.tag


def check_schedule(kind, seed):
    rig = Loose(plan_for(kind), seed)
    seen, counted = run_with_faults(rig, seed), {name: {} for name in rig.names}
    rounds = [ended.record.round for ended in rig.ended]
    assert rounds == sorted(set(rounds))
    assert rig.end.failure is None or "fell short" in rig.end.failure or "skipped" in rig.end.failure
    for earlier, ended in zip(rig.ended, rig.ended[1:], strict=False):
        record, before, after = ended.record, exact_model(earlier.state), exact_model(ended.state)
        seen.update({record.status: 1, "retried": record.retries > 0, "stale": bool(record.staleness)})
        if record.status != "updated":
            assert np.array_equal(flat(before), flat(after))
            continue
        for name, state in assert_right_sum(rig, before, after, record).items():
            assert state.round not in counted[name], "one result was counted twice"
            counted[name][state.round] = record.round

    for name in rig.names:
        assert not rig.emitted(name, Notice)
        assert_each_result_has_one_look(rig.plan, rig.effects[name])
        for work in rig.emitted(name, Work):
            assert np.array_equal(flat(work.model), flat(rig.ended[work.round - 1].state.model))
            if rig.plan.keeps_memory:
                last = max((done for done, taken in counted[name].items() if taken < work.round), default=None)
                assert (work.memory and int(work.memory.strategy["from"]["round"])) == last
    return seen


def test_under_any_faults_each_sum_is_right_and_no_result_is_opened_twice():
    seen = Counter()
    for kind, seed in product(KINDS, range(SCHEDULES)):
        try:
            counts = check_schedule(kind, derive_seed(seed, kind))
        except Exception as error:
            error.add_note(f"in schedule {seed} of {kind}")
            raise
        seen += counts + Counter({kind: counts["updated"]})
    assert min(seen[each] for each in (*KINDS, "retried", "skipped", "stale")) >= 2
    assert min(seen[fault] for fault in ("lost", "late", "repeated", "server restart", "client restart")) >= 10
