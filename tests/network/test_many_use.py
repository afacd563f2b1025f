"""An invitation that many clients share."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from fedcore.api.errors import InputError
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
