"""Lost, repeated and reordered messages, timeouts and restarts, with compression, stale work, deadlines and blocks."""

from collections import Counter
from functools import cache
from itertools import product

import numpy as np
import torch

from fedcore import Job
from fedcore.api.randomness import derive_seed
from fedcore.trusted import messages as m
from fedcore.trusted.client.effects import Answer, Charge, Notice, Work
from fedcore.trusted.contract import Contract
from fedcore.trusted.outcome import Memory, Outcome
from fedcore.trusted.updates import delta_slot
from tests.support.contracts import blocks_of, layout_of, left_out_by, prepared, stage_of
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
def contract_for(kind):
    return Contract.of(Job(rounds=ROUNDS, app=Exact(hidden=SCALED, test_fraction=0), **KINDS[kind]))


class Loose(Rig):
    """Notes, for each upload of an update, the work that it came from and what the client says it left out."""

    def __init__(self, contract, seed):
        super().__init__(contract, clients=9, seed=seed, weights=range(20, 110, 10))
        self.uploads = {}
        if blocks_of(contract):
            self.weights = dict.fromkeys(self.names, 1)

    def change(self, name, round):
        draw = np.random.default_rng(derive_seed(self.seed, name, round))
        return {key: torch.from_numpy(draw.normal(size=self.start[key].shape)) for key in sorted(self.start)}

    def outcome(self, name, work):
        contract, change, blocks = self.contract, self.change(name, work.round), ()
        if blocks_of(contract):
            blocks = (0, 1) if name in self.names[:5] else (1,)
            change = {key: change[key] for key in blocks_of(contract).tensors(blocks)}
        values = {delta_slot(key): change[key] for key in change}
        values |= {slot: torch.tensor(1.0) for slot in layout_of(contract).wide}
        memory = Memory({"from": {"round": torch.tensor(work.round)}}, {}) if contract.keeps_memory else None
        outcome = Outcome(values, float(self.weights[name]), memory, 100.0 if contract.budget else None, blocks=blocks)
        if contract.job.compression:
            return prepared(stage_of(contract, "compression"), outcome, work.stages.get("compression", {}))
        return outcome

    def ask(self, name, request, crash_after=None):
        reply = super().ask(name, request, crash_after)
        if isinstance(reply, m.Upload) and reply.tag.sum == "update":
            self.uploads.setdefault((name, reply.tag), self.saved[name])
        return reply


def exact_model(state):
    return {key: tensor + state.residual.get(key, 0) for key, tensor in state.model.items()}


def assert_right_sum(rig, before, after, record):
    """What the model gained, with what the clients keep for later, is the weighted mean of their discounted changes."""
    seals = [request for _, request in rig.sent if isinstance(request, m.Seal) and request.tag.sum == "update"]
    seal = [each for each in seals if each.tag.round == record.round][-1]
    states = {name: rig.uploads[name, seal.tag] for name in record.contributors}
    assigned = dict(zip(seal.members, seal.blocks, strict=False))
    for key in rig.start:
        names = [name for name in states if not assigned or key in blocks_of(rig.contract).tensors(assigned[name])]
        moved, slot = (after[key] - before[key]).numpy(), delta_slot(key)
        if not names:
            assert not moved.any()
            continue
        assert len(names) >= 3
        parts = []
        for name in names:
            state = states[name]
            kept = state.next_memory or Memory({}, {})
            shown = rig.change(name, state.round)[key] - left_out_by(kept, "residual").get(slot, 0)
            parts.append(
                (shown / (1 + record.round - state.round) - left_out_by(kept, "rounding").get(slot, 0)).numpy()
            )
        # Only packed tensors remember what was scaled away to fit an earlier attempt's scale.
        if not record.saturated or (
            layout_of(rig.contract).packed and key in rig.contract.training.pipeline.payload.large
        ):
            expected = np.average(parts, axis=0, weights=[rig.weights[name] for name in names])
            np.testing.assert_allclose(moved, expected, atol=1e-5)
    return states


def assert_each_result_has_one_look(contract, effects):
    round, paid, tags = None, set(), {}
    for effect in effects:
        if isinstance(effect, Work):
            round = effect.round
        elif isinstance(effect, Charge):
            paid.add((effect.round, effect.purpose))
        elif isinstance(effect, Answer) and isinstance(reply := effect.reply, m.Upload | m.Reveal):
            assert not contract.budget or (round, "update") in paid
            if isinstance(reply, m.Reveal) or blocks_of(contract):
                assert tags.setdefault((round, reply.tag.sum, type(reply)), reply.tag) == reply.tag


def check_schedule(kind, seed):
    rig = Loose(contract_for(kind), seed)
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
        assert_each_result_has_one_look(rig.contract, rig.effects[name])
        for work in rig.emitted(name, Work):
            assert np.array_equal(flat(work.model), flat(rig.ended[work.round - 1].state.model))
            if rig.contract.keeps_memory:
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
