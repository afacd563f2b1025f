"""An invitation that many clients share."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from fedcore.api.errors import InputError, RunError
from fedcore.network.client import link
from fedcore.storage.registry import Denied
from tests.support.commands import fedcore


def test_each_joiner_gets_a_name_until_the_places_are_taken(federation):
    federation.invite("home-2")
    invited = fedcore("server", "invite", federation.home.path, "home", "--uses", 2)
    [token] = invited.out.split()
    with federation.listening():
        first = federation.join("x", token)
        assert '"home": 1 of 2 places taken' in fedcore("server", "status", federation.home.path).out
        assert [first.settings.name, federation.join("y", token).settings.name] == ["home-1", "home-3"]
        with pytest.raises(InputError, match="All 2 places"):
            federation.join("z", token)
        assert not (federation.folder / "z").exists()
        assert federation.join("x", token).settings.name == "home-1"


def test_the_cap_holds_when_many_join_at_once(federation):
    registry = federation.home.registry
    registry.invite("home", b"token", 2**32, uses=5)

    def join(number):
        try:
            return registry.enrol(b"token", b"key %d" % number, b"identity %d" % number)
        except Denied:
            return None

    with ThreadPoolExecutor(16) as pool:
        names = [name for name in pool.map(join, range(16)) if name]
    assert sorted(names) == list(registry.members()) == [f"home-{number}" for number in range(1, 6)]


def test_a_lost_answer_costs_no_second_place(federation, monkeypatch):
    def lose(*arguments, ask=link.ask_for_certificate):
        ask(*arguments)
        raise KeyboardInterrupt

    token = federation.invite("home", uses=2)
    with federation.listening():
        federation.join("x", token)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(link, "ask_for_certificate", lose)
            federation.join("y", token)
        assert federation.join("y", token).settings.name == "home-2"


def test_revoking_shuts_out_a_joiner_or_the_invitation_or_all(federation):
    registry, folder = federation.home.registry, federation.home.path
    token = federation.invite("home", uses=9)
    with federation.listening():
        for name in "xyz":
            federation.join(name, token)
        fedcore("server", "revoke", folder, "home-1")
        with pytest.raises(InputError, match='"home-1" has been revoked'):
            federation.join("x", token)
        assert "--joiners" in fedcore("server", "revoke", folder, "home").err
        with pytest.raises(InputError, match="invitation was revoked"):
            federation.join("late", token)
    assert [member.revoked for member in registry.members().values()] == [True, False, False]
    assert fedcore("server", "revoke", folder, "home", "--joiners").status == 0
    assert all(member.revoked for member in registry.members().values())


@pytest.mark.parametrize("arguments", [("home", "--uses", 0), ("home", "--uses", 100_001), ("n" * 57, "--uses", 2)])
def test_an_invitation_past_the_limits_is_refused(federation, arguments):
    refused = fedcore("server", "invite", federation.home.path, *arguments)
    assert (refused.status, refused.out, federation.home.registry.invited()) == (2, "", {})


def enrol_fleet(federation, size, uses):
    federation.home.registry.invite("home", b"token", 2**32, uses)
    for number in range(size):
        federation.home.registry.enrol(b"token", b"key %d" % number, b"identity %d" % number)


def test_status_keeps_full_and_expired_invitations_and_lists_clients_in_counting_order(federation):
    enrol_fleet(federation, 12, uses=12)
    federation.home.registry.invite("old", b"old", 1, uses=3)
    said = fedcore("server", "status", federation.home.path).out
    assert '"home": 12 of 12 places taken.\n' in said
    assert '"old": 0 of 3 places taken. It has expired.' in said
    status = json.loads(fedcore("server", "status", federation.home.path, "--json").out)
    assert status["invitations"]["home"] == {"used": 12, "uses": 12, "expired": False}
    assert list(status["clients"]) == [f"home-{number}" for number in range(1, 13)]


def test_status_counts_a_large_fleet_by_state(federation):
    enrol_fleet(federation, 60, uses=100)
    federation.home.registry.revoke("home-41")
    lines = [" ".join(line.split()) for line in fedcore("server", "status", federation.home.path).out.splitlines()]
    assert {"59 not connected home-1, home-2, home-3", "1 revoked home-41"} <= set(lines)
    assert len(json.loads(fedcore("server", "status", federation.home.path, "--json").out)["clients"]) == 60


def test_inviting_again_says_that_the_earlier_token_is_void(federation):
    said = [fedcore("server", "invite", federation.home.path, "home", "--uses", 2).err for _ in range(2)]
    assert ["is now void" in each for each in said] == [False, True]


def test_a_closed_run_says_that_it_waits_for_the_free_places(federation, log):
    enrol_fleet(federation, 30, uses=1030)
    with pytest.raises(RunError, match=r'Not connected: 1,000 more to join as "home", home-1, .* and 11 more\.'):
        federation.serve(federation.job(cohort={"timeout": 0.1})).result()
    assert "set cohort.open = true" in log.text


def test_joining_again_with_another_flag_gives_the_line_to_set(federation):
    token = federation.invite("home", uses=2)
    with federation.listening():
        federation.join("x", token)
        with pytest.raises(InputError, match=r"Set allow_open = true under \[jobs\]"):
            federation.join("x", token, policy={"jobs.allow_open": True})


@pytest.mark.parametrize(("more", "advised"), [({}, True), ({"max_rounds": 1}, False)])
def test_an_open_job_under_dp_is_told_of_max_rounds(federation, log, more, advised):
    options = {"cohort": {"open": True, "size": 3, "timeout": 0.1}, "privacy": {"epsilon": 1} | more}
    assert ("set privacy.max_rounds" in fedcore("check", federation.job_file(**options)).out) == advised
    with pytest.raises(RunError, match="0 clients accepted"):
        federation.serve(federation.job(**options)).result()
    assert ("set privacy.max_rounds" in log.text) == advised
