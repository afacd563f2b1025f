"""What a client notes of its owner's decisions, and how it tells its owner of an offer."""

import json
import os
import sys
import threading

import pytest

from fedcore.disk.trail import account
from fedcore.network.client import service
from tests.support.commands import fedcore

RECORD = """import json, os, sys
given = {key: value for key, value in os.environ.items() if key.startswith("FEDCORE_")}
with open("told", "a") as file:
    print(json.dumps([sys.argv[1:], given, sys.stdin.read()]), file=file)
"""


def notify(server, *command, timeout=60):
    server.policy["notify"] = {"command": list(command), "timeout": timeout}
    server.edit(jobs={"auto_approve": False})


def told(server):
    for thread in threading.enumerate():
        if thread.name == "notify":
            thread.join(100)
            assert not thread.is_alive()
    path = server.folder / "told"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def test_the_trail_says_who_answered_and_whether_by_hand(server):
    assert server.offer(b"1") == "accepted"
    server.edit(jobs={"auto_approve": False})
    for nonce, options in ((b"2", ["--reject"]), (b"3", [])):
        server.offer(nonce)
        fedcore("client", "approve", server.folder, server.home.pending().code, *options)
        server.tick()
    answers = [each for each in server.home.trail.read() if "by_hand" in each]
    assert [(each["event"], each["by_hand"], each.get("by")) for each in answers] == [
        ("approved", False, None),
        ("rejected", True, account()),
        ("approved", True, account()),
    ]
    fedcore("client", "withdraw", server.folder)
    withdrawn = {each["run"] for each in server.home.trail.read() if each["event"] == "withdrawn"}
    assert withdrawn == {answers[0]["run"], server.run.hex()}


def test_a_refusal_is_noted_by_its_code_without_the_cell_that_caused_it(server):
    server.table.write_text(server.table.read_text() + "Mrs Smith,F,1\n")
    code = server.offer()
    assert "Mrs Smith" in (server.folder / "last-problem.txt").read_text()
    assert server.home.trail.latest("refused")["reason"] == code
    assert "Smith" not in server.home.trail.path.read_text()


def test_the_command_runs_once_for_an_offer_and_gets_its_name_as_data(server):
    notify(server, sys.executable, "-c", RECORD, "$FEDCORE_JOB")
    assert server.offer(name="$(touch made); x") == "undecided"
    server.reconnect()
    server.restart()
    assert server.reconnect() == "undecided"
    [(arguments, variables, message)] = told(server)
    assert arguments == ["$FEDCORE_JOB"] and not (server.folder / "made").exists()
    assert (variables["FEDCORE_JOB"], variables["FEDCORE_CODE"]) == ("$(touch made); x", server.home.pending().code)
    assert variables["FEDCORE_CODE"] in message
    server.offer(b"2")
    assert len(told(server)) == 2


@pytest.mark.skipif(sys.platform == "win32" or os.geteuid() != 0, reason="only root can become another user")
def test_root_runs_the_command_as_the_folders_owner(server, capfd):
    notify(server, "/bin/sh", "-c", "echo as $(id -u) in $(id -G) >&2")
    os.chown(server.folder, 54321, 54322)
    assert server.offer() == "undecided"
    told(server)
    assert "as 54321 in 54322\n" in capfd.readouterr().err


def test_under_automatic_approval_it_runs_only_when_a_person_is_needed(server):
    notify(server, sys.executable, "-c", RECORD)
    server.edit(jobs={"auto_approve": True})
    assert server.offer() == "accepted" and not told(server)
    server.roster["b"] = b"x" * 32
    assert server.offer(b"2") == server.reconnect() == "roster"
    assert len(told(server)) == 1


@pytest.mark.parametrize(
    ("command", "timeout", "said"),
    [
        (["./no-such-program"], 60, "could not be started"),
        ([sys.executable, "-c", "raise SystemExit(3)"], 60, "status 3"),
        ([sys.executable, "-c", "import time; time.sleep(200)"], 0.1, "stopped after 0.1 s"),
    ],
)
def test_a_command_that_fails_or_hangs_harms_nothing(server, caplog, command, timeout, said):
    notify(server, *command, timeout=timeout)
    assert server.offer() == "undecided"
    told(server)
    assert said in caplog.text
    server.home.answer(server.home.pending().terms, True)
    assert server.tick() == "accepted"


def test_an_unreadable_offer_is_noted_once_and_a_flood_of_them_only_so_far(server, monkeypatch):
    def noted():
        return [each["run"] for each in server.home.trail.read() if each["event"] == "refused"]

    monkeypatch.setattr(service, "_MOST_OFFERS", 3)
    runs = [bytes([n]) * 32 for n in range(5)]
    for run in runs[:1] + runs:
        assert server.offer_text("not a job", run) == "cannot_run"
    assert noted() == [run.hex() for run in runs[:3]]
    server.run = runs[0]
    server.end()
    server.offer_text("not a job", runs[4])
    assert noted()[3:] == [runs[4].hex()]
