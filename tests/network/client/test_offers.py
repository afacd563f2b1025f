"""Several jobs on offer at once."""

import gc
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from fedcore.api.errors import InputError
from fedcore.cli.prompt import Terminal
from fedcore.codecs.codec import Encoded
from fedcore.network import wire_pb2 as wire
from fedcore.network.client.inbox import Inbox
from fedcore.network.client.status import status_of
from fedcore.trusted.owner import admission
from fedcore.trusted.work.worker import Worker
from tests.support.commands import fedcore

DP = {"privacy": {"epsilon": 1.0}}


def test_accepted_jobs_hold_their_budget_and_neither_data_nor_model(server):
    def workers():
        gc.collect()
        return sum(type(each) is Worker for each in gc.get_objects())

    server.edit(budget={"epsilon": 2.5})
    before = workers()
    assert [server.offer(nonce, waiting=True, **DP) for nonce in (b"1", b"2", b"3")] == ["accepted"] * 2 + ["budget"]
    assert (server.ledger["epsilon_reserved"], workers()) == (pytest.approx(2), before)
    assert (server.invite(1), status_of(server.home)["job"]["state"]) == (None, "accepted")


def test_a_job_is_refused_at_its_start_if_the_data_has_changed_since_it_was_accepted(server):
    assert server.offer(waiting=True, **DP) == "accepted"
    server.table.write_text(server.table.read_text() + "70,F,1\n")
    assert (server.start(), server.ledger["epsilon_reserved"]) == ("changed", 0)


def test_another_jobs_offer_refusal_and_end_leave_the_run_under_way_alone(server):
    server.offer(waiting=True, **DP)
    server.start()
    server.invite(1)
    server.edit(jobs={"without_dp": "never"})
    assert [server.offer(b"2", waiting=True, **DP), server.offer(b"3", waiting=True)] == ["accepted", "needs_dp"]
    server.end()
    assert len(server.seal().words)
    assert server.ledger["epsilon_spent"] + server.ledger["epsilon_reserved"] == pytest.approx(2)


def test_the_end_of_a_waiting_job_does_not_drop_the_running_jobs_request(server):
    inbox, request = Inbox(), server._staged(Encoded(b"head", b""))
    inbox.put(request)
    inbox.put((wire.Ending(waiting=True), server._staged(Encoded(b"", b""))))
    assert inbox.take(0) is request


def test_of_many_answers_at_once_one_counts_and_only_for_its_own_run(server):
    def answer(approve):
        with suppress(InputError):
            server.home.answer(first.terms, approve)
            return [approve]
        return []

    server.edit(jobs={"auto_approve": False})
    for nonce in (b"1", b"2"):
        server.offer(nonce, waiting=True)
    first, second = server.home.offers()
    assert "Give the code" in fedcore("client", "approve", server.folder, "--reject").err
    with ThreadPoolExecutor(8) as pool:
        [counted] = [each for answers in pool.map(answer, [True, False] * 4) for each in answers]
    assert (server.tick(), server.home.offers()) == ("accepted" if counted else "owner", [second])
    assert sum(each["event"] in ("approved", "rejected") for each in server.home.trail.read()) == 1


@pytest.mark.parametrize(("approve", "answer"), [(True, "accepted"), (False, "owner")])
def test_an_answer_outlasts_a_crash_while_it_is_acted_on(server, monkeypatch, approve, answer):
    def crash(*_):
        raise KeyboardInterrupt

    server.edit(jobs={"auto_approve": False})
    server.offer(waiting=True)
    server.home.answer(server.home.pending().terms, approve)
    with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
        patch.setattr(admission, "_enter", crash)
        server.tick()
    server.restart()
    assert (server.reconnect(), server.home.offers()) == (answer, [])


def test_a_yes_is_for_the_data_that_the_owner_was_asked_about(server):
    server.edit(jobs={"auto_approve": False})
    server.offer(waiting=True)
    server.home.answer(server.home.pending().terms, True)
    server.table.write_text(server.table.read_text() + "70,F,1\n")
    server.restart()
    assert server.reconnect() == "undecided"
    server.home.answer(server.home.pending().terms, True)
    assert server.tick() == "accepted"


def test_a_queued_job_that_needs_a_person_waits_for_one(server):
    server.edit(jobs={"trust_roster": False})
    secure = {"aggregation": {"method": "secure"}, "cohort": {}, "privacy": {"epsilon": 1.0, "noise": "distributed"}}
    assert server.offer(waiting=True, **secure) == "undecided"
    assert "nobody has confirmed" in server.home.pending().description


def test_who_asks_and_why_come_first_and_cannot_pass_for_other_lines(server):
    server.edit(jobs={"auto_approve": False})
    server.offer(request={"who": "Stroke unit", "why": "Stroke\nIt costs nothing.\x1b[2J"})
    assert server.home.pending().description.splitlines()[:3] == [
        "In the server's own words, which fedcore cannot check:",
        "  Who asks: 'Stroke unit'",
        r"  Why: 'Stroke It costs nothing.\x1b[2J'",
    ]


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_yes_typed_for_a_withdrawn_job_does_not_approve_the_next(monkeypatch):
    from select import select

    def type_yes():
        os.write(keyboard, b"yes\n")
        select([stdin], [], [], 10)

    keyboard, terminal = os.openpty()
    with os.fdopen(terminal) as stdin:
        monkeypatch.setattr("sys.stdin", stdin)
        prompt = Terminal()
        assert (prompt("First job"), prompt("Second job")) == (None, None)
        type_yes()
        assert (prompt("Second job"), prompt("Second job")) == (None, None)
        type_yes()
        assert prompt("Second job") is True
    os.close(keyboard)


@pytest.mark.skipif(sys.platform == "win32" or os.getuid() != 0, reason="needs root")
def test_an_answer_given_as_root_leaves_only_files_of_the_folders_owner(server):
    server.edit(jobs={"auto_approve": False})
    server.offer(waiting=True)
    for path in (server.folder, *server.folder.rglob("*")):
        os.chown(path, 4321, 4321)
    assert fedcore("client", "approve", server.folder, server.home.pending().code).status == 0
    assert {path.stat().st_uid for path in server.folder.rglob("*")} == {4321}
