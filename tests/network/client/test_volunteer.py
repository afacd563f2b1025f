"""What a client does with an open roster, with its own limits, and with requests that have gone stale."""

from types import SimpleNamespace

import pytest
import torch

from fedcore.codecs.codec import Encoded
from fedcore.network import frames
from fedcore.network import wire_pb2 as wire
from fedcore.network.client import limits
from fedcore.network.client.inbox import Inbox
from fedcore.trusted import messages as m
from tests.support.commands import fedcore
from tests.support.deployment import APP

OPEN = {"cohort": {"open": True, "min_size": 1}}


def join_openly(server):
    server.edit(jobs={"allow_open": True})
    server.roster = {"a": server.roster["a"]}
    assert server.offer(**OPEN) == "accepted"


def introduce(server, **roster):
    return server.tell(wire.Introduction(run=server.run, roster=roster))


def test_automatic_approval_alone_takes_neither_open_nor_asynchronous_jobs(server):
    assert server.offer(cohort={"asynchronous": True, "min_size": 1}) == "asynchronous"
    server.roster = {"a": server.roster["a"]}
    assert server.offer(**OPEN) == "open"


def test_the_owner_is_told_what_an_open_roster_costs(server):
    server.edit(jobs={"allow_open": True, "auto_approve": False})
    server.roster = {"a": server.roster["a"]}
    assert server.offer(**OPEN) == "undecided"
    assert "can isolate anyone" in server.home.pending().description


def test_a_cohort_may_have_only_peers_who_were_introduced(server):
    join_openly(server)
    seal = m.Seal(server.invite(1).tag, ("a", "new"), ())
    assert server.ask(seal).reason == "refused"
    introduce(server, new=b"n" * 32)
    assert isinstance(server.ask(seal), m.Upload)


def test_a_key_never_changes_under_a_name_even_across_a_restart(server):
    join_openly(server)
    introduce(server, new=b"n" * 32)
    server.restart()
    assert server.reconnect() == "accepted"
    assert introduce(server, new=b"n" * 32) is None
    assert introduce(server, new=b"x" * 32) == "roster"


@pytest.mark.parametrize("peer", [{"b": b"x" * 32}, {"a": b"x" * 32}, {"short": b"x"}, {"a\nb": b"x" * 32}])
def test_an_open_roster_cannot_replace_a_pinned_key_or_add_a_malformed_one(server, peer):
    assert server.offer() == "accepted"
    join_openly(server)
    assert introduce(server, **peer) == "roster"
    assert server.home.trust().roster == ["a", "b", "c"]


def test_a_closed_roster_takes_no_newcomer(server):
    server.edit(jobs={"allow_open": True})
    server.offer()
    assert introduce(server, new=b"n" * 32) == "roster"


def test_a_job_that_does_not_fit_the_memory_is_refused_with_the_cure(server, caplog):
    server.policy["limits"] = {}
    server.edit(limits={"memory": 1})
    assert server.offer(app=APP | {"hidden": [1024, 1024]}) == "memory"
    assert "limits.memory" in caplog.text and not any(job["active"] for job in server.ledger["jobs"])
    server.edit(limits={"memory": 10_000})
    assert server.offer(app=APP | {"hidden": [1024, 1024]}) == "accepted"


def test_the_threads_are_limited(server):
    server.policy["limits"], before = {}, torch.get_num_threads()
    server.edit(limits={"threads": 2})
    torch.set_num_threads(3)
    try:
        server.offer()
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(before)


def test_an_upload_never_gets_ahead_of_the_rate(server, monkeypatch):
    waits = []
    monkeypatch.setattr(limits, "time", SimpleNamespace(monotonic=lambda: sum(waits), sleep=waits.append))
    server.policy["limits"] = {}
    server.edit(limits={"upload_mbps": 0.08})
    server.offer(app=APP | {"hidden": [64]})
    size = 4 * len(server.look(1))
    assert size / 10_000 < sum(waits) < (size + 1000) / 10_000
    assert max(waits) < 0.06


def test_the_flags_become_the_policy(federation):
    flags = ["--allow-open", "--allow-asynchronous", "--threads", 2, "--memory", 500, "--upload-mbps", 1.5]
    command = ["client", "join", federation.folder / "a", federation.invite("a"), "--data", federation.table("a")]
    with federation.listening():
        assert "--memory: nan" in fedcore(*command, "--memory", "nan").err
        assert "take this one's masks off" in " ".join(fedcore(*command, *flags).err.split())
    policy = federation.client("a").policy()
    assert policy.jobs.allow_open and policy.jobs.allow_asynchronous
    assert dict(policy.limits) == {"threads": 2, "memory": 500, "upload_mbps": 1.5}


def test_a_model_too_large_to_stage_in_memory_is_trained_on_and_kept_as_it_came(server):
    server.offer(app=APP | {"hidden": [600, 600]})
    assert isinstance(server.invite(1), m.Ready)
    server.end(model := bytes(range(251)) * 5000)
    assert (server.state_file.parent / "model.safetensors").read_bytes() == model


def test_a_busy_client_finds_only_the_latest_request_and_all_else_in_order(tmp_path):
    def request(head):
        staging = frames.Staging(len(head), 0, tmp_path)
        staging.add(wire.Frame(chunk=head))
        return staging

    inbox, introduction = Inbox(), wire.Introduction(run=b"run")
    for item in (request(b"1"), request(b"2"), introduction, request(b"3"), request(b"4")):
        inbox.put(item)
    assert (inbox.take(0), inbox.take(0).take(), inbox.take(0)) == (introduction, Encoded(b"4", b""), None)
