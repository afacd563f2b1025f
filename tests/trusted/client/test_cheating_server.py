"""Real clients against a scripted, in-process server that breaks one rule at a time."""

from dataclasses import replace

import pytest
import torch

from fedcore.trusted import messages as m
from fedcore.trusted.client.effects import Answer, Notice, Release, SaveClient, Work
from fedcore.trusted.secagg import shamir
from fedcore.trusted.secagg.manifest import commit
from tests.support.rig import SCALED, Rig, make_contract


class Script(Rig):
    """Seven clients, so the threshold is five. The script sends every request itself."""

    def __init__(self, **options):
        super().__init__(make_contract(rounds=2, **options), clients=7)
        self.tag = m.Tag(self.run, 1, 1, "update")

    def invite(self, **changes):
        return replace(m.Invite(self.tag, self.start, {}, self.contract.network.frozen, {}), **changes)

    def seal(self, names=None):
        return m.Seal(self.tag, tuple(names or self.names), ())

    def inbox(self, name):
        return m.Inbox(self.tag, {sender: sent.shares[name] for sender, sent in self.shares.items() if sender != name})

    def tell(self, request, names=None):
        return {name: self.ask(name, request) for name in names or self.names}

    def collect_keys(self):
        self.keys = {name: reply.keys for name, reply in self.tell(self.seal()).items()}

    def confirm(self, survivors, names=None):
        replies = self.tell(m.Survivors(self.tag, tuple(survivors)), names or survivors)
        return {name: reply.signature for name, reply in replies.items()}

    def honest_until(self, request):
        """Plays fair up to, but not including, that request."""
        steps = {
            m.Invite: lambda: self.tell(self.invite()),
            m.Seal: self.collect_keys,
            m.Peers: lambda: setattr(self, "shares", self.tell(m.Peers(self.tag, self.keys))),
            m.Inbox: lambda: [self.ask(name, self.inbox(name)) for name in self.names],
            m.Survivors: lambda: setattr(self, "signatures", self.confirm(self.names)),
            m.Unmask: lambda: self.tell(m.Unmask(self.tag, self.signatures)),
        }
        for kind, step in steps.items():
            if kind is request:
                break
            step()
        assert not any(self.replies(name, m.Decline) for name in self.names)
        return self

    def refuses(self, name, request, because, unopened=()):
        before = len(self.effects[name])
        assert self.ask(name, request) == m.Decline(request.tag, "refused", unopened)
        notice, _ = self.effects[name][before:]
        assert isinstance(notice, Notice)
        assert because in notice.text


def test_the_script_is_answered_when_it_plays_fair():
    script = Script().honest_until(None)
    assert all(len(script.replies(name, m.Reveal)) == 1 for name in script.names)


@pytest.mark.parametrize("part", ["channel", "mask", "commitment"])
def test_a_swapped_key_is_refused(part):
    script = Script().honest_until(m.Peers)
    keys = script.keys | {"c3": replace(script.keys["c3"], **{part: script.entropy(32)})}
    for name in script.names:
        script.refuses(name, m.Peers(script.tag, keys), "own keys were swapped" if name == "c3" else "not signed")


def test_keys_replayed_from_an_earlier_attempt_are_refused():
    script = Script().honest_until(m.Peers)
    old, script.tag = script.keys, replace(script.tag, attempt=2)
    script.honest_until(m.Peers).refuses("c0", m.Peers(script.tag, script.keys | {"c3": old["c3"]}), "not signed")


@pytest.mark.parametrize("part", ["model", "shared", "counted"])
def test_singling_a_client_out_with_different_inputs_is_refused_before_any_upload(part):
    script = Script()
    other = {
        "model": script.start | {"bias": script.start["bias"] + 1e-12},
        "shared": {"control": {"bias": torch.ones(1)}},
        "counted": {"c1": 1},
    }
    script.ask("c0", script.invite(**{part: other[part]}))
    script.tell(script.invite(), script.names[1:])
    script.collect_keys()
    for name in script.names:
        script.refuses(name, m.Peers(script.tag, script.keys), "not signed")
        assert not script.emitted(name, Release)


def test_different_grids_are_refused():
    script = Script(hidden=SCALED).honest_until(m.Seal)
    seals = {name: replace(script.seal(), exponents=(-20 if name == "c0" else 40,) * 4) for name in script.names}
    keys = {name: script.ask(name, seal).keys for name, seal in seals.items()}
    script.refuses("c0", m.Peers(script.tag, keys), "not signed")


@pytest.mark.parametrize("restart", [False, True])
def test_a_retry_with_a_different_model_is_refused(restart):
    script = Script().honest_until(m.Seal)
    if restart:
        script.restart("c0")
    model = {name: tensor + 1 for name, tensor in script.start.items()}
    script.refuses("c0", script.invite(tag=replace(script.tag, attempt=2), model=model), "different model")


@pytest.mark.parametrize("change", [{"run": b"other"}, {"round": 3}, {"sum": "evaluation"}, {"sum": "scale"}])
def test_work_that_the_job_does_not_plan_is_refused(change):
    script = Script()
    script.refuses("c0", script.invite(tag=replace(script.tag, **change)), "job")


def test_a_model_of_another_shape_is_not_trained():
    script = Script()
    assert script.ask("c0", script.invite(model={"bias": torch.zeros(2)})).reason == "other_model"
    assert script.ask("c0", script.invite(frozen=b"other")).reason == "other_model"


@pytest.mark.parametrize(
    ("min_size", "members", "because"),
    [
        (1, ("c0", "c1"), "promises 3"),
        (5, ("c0", "c1", "c2", "c3"), "promises 5"),
        (3, ("c0", "c1", "c1"), "twice"),
        (3, ("c0", "c1", "invented"), "outside the roster"),
        (3, ("c1", "c2", "c3"), "leaves out this client"),
    ],
)
def test_too_small_or_padded_a_cohort_is_refused(min_size, members, because):
    script = Script(min_size=min_size).honest_until(m.Seal)
    script.refuses("c0", script.seal(members), because)


@pytest.mark.parametrize("stage", [m.Peers, m.Inbox, m.Survivors, m.Unmask])
def test_a_cohort_whittled_below_the_threshold_is_refused_at_every_stage(stage):
    script, few = Script().honest_until(stage), ("c0", "c1", "c2", "c3")
    whittle = {
        m.Peers: lambda: {name: script.keys[name] for name in few},
        m.Inbox: lambda: {name: script.shares[name].shares["c0"] for name in few[1:]},
        m.Survivors: lambda: (*few, "c3"),
        m.Unmask: lambda: {name: script.signatures[name] for name in few},
    }
    script.refuses("c0", stage(script.tag, whittle[stage]()), "the threshold is 5")


@pytest.mark.parametrize(("sender", "recipient"), [("c0", "c1"), ("c1", "c2"), ("c2", "c0")])
def test_reflected_or_misdirected_shares_are_refused(sender, recipient):
    script = Script().honest_until(m.Inbox)
    shares = script.inbox("c0").shares | {"c1": script.shares[sender].shares[recipient]}
    script.refuses("c0", m.Inbox(script.tag, shares), "not genuine", unopened=("c1",))


def test_different_survivor_lists_open_nothing():
    script = Script().honest_until(m.Survivors)
    first = script.confirm(script.names, script.names[:3])
    second = script.confirm(script.names[1:], script.names[3:])
    for name in first:
        script.refuses(name, m.Unmask(script.tag, first | second), "did not confirm")
    for name in second:
        script.refuses(name, m.Unmask(script.tag, second), "the threshold is 5")


def test_a_client_given_fewer_peers_to_mask_with_than_the_rest_reveals_nothing():
    script = Script().honest_until(m.Inbox)
    survivors = script.names[:5]
    script.ask("c0", m.Inbox(script.tag, {name: script.shares[name].shares["c0"] for name in survivors[1:]}))
    for name in survivors[1:]:
        script.ask(name, script.inbox(name))
    unmask = m.Unmask(script.tag, script.confirm(survivors))
    for name in survivors:
        script.refuses(name, unmask, "did not confirm")


def test_a_client_called_dropped_keeps_its_self_mask_and_both_shares_are_never_given():
    script = Script().honest_until(m.Survivors)
    survivors = script.names[1:]
    revealed = script.tell(m.Unmask(script.tag, script.confirm(survivors)), survivors)
    weights = shamir.lagrange_weights(range(2, 8))
    for name in script.names:
        secret = shamir.combine([reply.shares[name] for reply in revealed.values()], weights)
        assert (commit(secret) == script.keys[name].commitment) == (name != "c0")
    for name in survivors:
        script.refuses(name, m.Survivors(script.tag, tuple(script.names)), "asked again")
        assert isinstance(script.ask(name, m.Unmask(script.tag, {})), m.Decline)


def test_unmasking_before_the_survivors_are_confirmed_is_refused():
    script = Script().honest_until(m.Survivors)
    script.refuses("c0", m.Unmask(script.tag, {}), "out of turn")


@pytest.mark.parametrize("private", [False, True])
@pytest.mark.parametrize("restart", [False, True])
def test_a_second_unmasking_of_one_round_is_refused(restart, private):
    script = Script(private=private).honest_until(None)
    script.tag = replace(script.tag, attempt=2)
    for name in script.names[1:]:
        assert [type(effect) for effect in script.effects[name][-2:]] == [SaveClient, Answer]
        if restart:
            script.restart(name)
        assert script.ask(name, script.invite()) == m.Ready(script.tag)
        script.refuses(name, script.seal(script.names[1:]), "already helped to unmask")


def test_a_restarted_client_does_not_join_the_same_attempt_with_new_keys():
    script = Script().honest_until(m.Peers)
    script.restart("c0")
    script.ask("c0", script.invite())
    assert script.ask("c0", script.seal()) == m.Decline(script.tag, "lost_place")


def test_an_earlier_attempt_cannot_be_unmasked_once_a_later_one_is_joined():
    script = Script().honest_until(m.Unmask)
    earlier, script.tag = m.Unmask(script.tag, script.signatures), replace(script.tag, attempt=2)
    script.honest_until(None)
    assert {reply.reason for reply in script.tell(earlier).values()} == {"lost_place"}


def test_a_round_cannot_be_reopened_by_way_of_a_later_one():
    script = Script().honest_until(None)
    script.ask("c0", script.invite(tag=replace(script.tag, round=2)))
    script.restart("c0")
    assert script.ask("c0", script.invite(tag=replace(script.tag, attempt=2))).reason == "lost_place"
    assert [work.round for work in script.emitted("c0", Work)] == [1, 2]
