import pytest

from fedcore.api import InputError
from tests.support.deployment import Federation


def test_joining_again_never_replaces_a_lost_policy_with_one_that_has_no_budget(tmp_path):
    with Federation(tmp_path) as federation:
        federation.enrol("a", max_epsilon=1)
        (tmp_path / "a/policy.toml").unlink()
        with pytest.raises(InputError, match=r"policy\.toml: this file is missing"):
            federation.enrol("a", max_epsilon=1)
        assert not (tmp_path / "a/policy.toml").exists()


def test_joining_again_never_replaces_a_lost_ledger_with_an_empty_one(tmp_path):
    with Federation(tmp_path) as federation:
        federation.enrol("a", max_epsilon=1)
        (tmp_path / "a/runs").mkdir()
        for name in ("client.json", "ledger.sqlite"):
            (tmp_path / "a" / name).unlink()
        federation.enrol("a", max_epsilon=1)
        assert not (tmp_path / "a/ledger.sqlite").exists()
