"""A server tries to get a look that is free, repeated or unapproved."""

import errno
import shutil
from unittest import mock

import pytest

from fedcore.api import jobfile
from fedcore.api.errors import InputError, RunError
from fedcore.disk import checkpoint
from fedcore.trusted import messages as m
from fedcore.trusted.offers import run_id
from fedcore_clients.tabular.app import Tabular
from tests.support.deployment import APP

DP = {"privacy": {"epsilon": 1.0}}


def test_neither_a_reconnection_nor_a_restart_nor_an_ending_buys_fresh_noise(server):
    server.offer(**DP)
    first, spent = server.look(1), server.ledger["epsilon_spent"]
    for attempt, disturb in enumerate((server.tick, server.restart, server.end), 2):
        disturb()
        assert server.reconnect() == "accepted"
        assert server.look(1, attempt) == first
    assert server.ledger["epsilon_spent"] == spent
    assert len(server.ledger["releases"]) == 4


def test_a_run_offered_again_never_goes_back_to_an_earlier_round(server):
    server.offer(**DP)
    server.look(2)
    server.end()
    server.restart()
    server.reconnect()
    assert server.invite(1).reason == "lost_place"


def test_a_second_run_of_the_same_job_is_charged_again(server):
    server.edit(budget={"epsilon": 1.5})
    server.offer(b"1", rounds=1, **DP)
    server.look(1)
    assert server.offer(b"2", rounds=1, **DP) == "budget"
    assert server.invite(1) is None


def test_a_run_id_cannot_be_reused_for_another_job_or_roster(server):
    server.offer(**DP)
    run = server.run
    assert server.offer(run=run, privacy={"epsilon": 9.0}) == "roster"
    server.roster["d"] = b"d" * 32
    assert server.offer(**DP) == "roster"
    del server.roster["d"]
    assert server.offer(b"2", run=run[:16] + b"x" * 16, **DP) == "lost_state"
    assert server.invite(1) is None


@pytest.mark.parametrize("run", [b"", b"short", b"r" * 32])
def test_a_run_id_that_does_not_follow_from_the_job_is_refused(server, run):
    server.offer()
    assert server.offer_text(jobfile.dumps(server.workspace.job), run) == "cannot_run"


def test_a_run_called_complete_cannot_go_on_or_have_its_model_replaced(server):
    server.offer()
    server.look(1)
    server.end(b"first")
    assert server.reconnect() == "finished"
    assert server.invite(2) is None
    server.end(b"second")
    assert server.state_file.with_name("model.safetensors").read_bytes() == b"first"


def test_a_model_for_a_run_that_was_never_joined_is_not_stored(server):
    server.run = b"r" * 32
    server.end(b"model")
    assert not (server.folder / "runs").exists()


def test_a_crash_between_the_charge_and_the_save_releases_nothing_and_costs_once(server):
    server.offer(rounds=1, app=APP | {"test_fraction": 0}, **DP)
    with mock.patch.object(checkpoint, "write", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        server.invite(1)
    assert not server.has_heard
    charged = server.ledger["epsilon_spent"]
    server.restart()
    assert server.reconnect() == "accepted"
    server.look(1)
    assert server.ledger["epsilon_spent"] == charged > 0.9


def test_a_full_disk_stops_the_client_before_it_answers(server):
    server.offer(**DP)
    full = OSError(errno.ENOSPC, "No space left on device")
    with mock.patch("os.fsync", side_effect=full), pytest.raises(RunError, match="No space left"):
        server.invite(1)
    assert not server.has_heard


def test_nothing_is_uploaded_that_the_ledger_could_not_list(server):
    server.offer()
    server.invite(1)
    (server.folder / "ledger.sqlite").unlink()
    with pytest.raises(InputError, match="missing"):
        server.seal()
    assert not server.has_heard


def test_a_missing_ledger_is_not_reported_to_the_server_as_an_empty_budget(server):
    server.edit(budget={"epsilon": 3.0})
    (server.folder / "ledger.sqlite").unlink()
    with pytest.raises(InputError, match="Restore it"):
        server.offer(**DP)
    assert not server.has_heard


@pytest.mark.parametrize("harm", ["deleted", "damaged", "old"])
def test_a_client_whose_state_is_harmed_sits_out_the_run_and_takes_the_next(server, harm):
    server.offer(**DP)
    server.look(1)
    old = server.state_file.read_bytes()
    server.look(2)
    if harm == "deleted":
        server.state_file.unlink()
    else:
        server.state_file.write_bytes(old if harm == "old" else old[:-1])
    server.restart()
    assert server.reconnect() == "lost_state"
    assert server.ledger["epsilon_reserved"] == 0
    assert server.offer(b"2", **DP) == "accepted"


def test_a_lost_state_buys_no_free_redraw_even_before_the_first_upload(server):
    server.offer(**DP)
    server.invite(1)
    server.state_file.unlink()
    server.restart()
    assert server.reconnect() == "lost_state"


@pytest.mark.parametrize("looks", [None, 1])
def test_a_ledger_restored_from_an_old_copy_ends_the_run(server, tmp_path, looks):
    if looks:
        server.offer(**DP)
        server.look(1)
    old = shutil.copy(server.folder / "ledger.sqlite", tmp_path / "old")
    server.offer(**DP)
    server.look(2)
    shutil.copy(old, server.folder / "ledger.sqlite")
    server.restart()
    assert server.reconnect() == "lost_state"


EDITS = [
    ({"jobs": {"require_secure_aggregation": True}}, "needs_secure"),
    ({"budget": {"epsilon": 0.9}}, "budget"),
    ({"budget": {"unit": "client"}}, "unit"),
    ({"data": {"name": "other"}}, "withdrawn"),
]


@pytest.mark.parametrize(("edit", "code"), EDITS)
@pytest.mark.parametrize("then", ["reconnect", "seal"])
def test_an_edited_policy_holds_back_a_result_that_is_already_computed(server, edit, code, then):
    server.offer(**DP)
    assert isinstance(server.invite(1), m.Ready)
    server.edit(**edit)
    assert getattr(server, then)() == code
    assert server.seal() is None
    server.edit(data={"name": "patients"})
    assert (server.ledger["releases"], server.ledger["epsilon_reserved"]) == ([], 0)


def test_raising_min_rows_ends_a_run_without_dp(server):
    server.offer()
    server.invite(1)
    server.edit(jobs={"min_rows": 61})
    assert server.seal() == "withdrawn"


def test_a_restart_does_not_carry_a_run_over_to_other_data(server, tmp_path):
    server.offer(**DP)
    server.look(1)
    server.edit(data={"path": str(shutil.copy(server.table, tmp_path / "other.csv"))})
    server.restart()
    assert server.reconnect() == "withdrawn"


def test_refusing_after_a_restart_frees_what_the_earlier_process_set_aside(server):
    server.offer(**DP)
    assert server.ledger["epsilon_reserved"] == pytest.approx(1)
    server.restart()
    server.edit(jobs={"apps": []})
    assert server.reconnect() == "app"
    assert server.ledger["epsilon_reserved"] == 0


def test_an_ending_or_the_next_job_frees_what_was_set_aside(server):
    server.offer(b"1", **DP)
    server.restart()
    server.offer(b"2", **DP)
    assert server.ledger["epsilon_reserved"] == pytest.approx(1)
    server.end()
    assert server.ledger["epsilon_reserved"] == 0


def test_a_job_cannot_run_a_file_or_an_importable_name(server, tmp_path):
    (code := tmp_path / "planted.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    for name in (f"{code}:App", "planted.py:App", "tests.support.toy:Toy", "tests.support.toy"):
        assert server.offer_text(f'[app]\nname = "{name}"') == "cannot_run"
    assert not (tmp_path / "ran").exists()


def test_a_job_cannot_choose_the_data_or_seed_the_noise(server):
    server.offer(**DP)
    text = jobfile.dumps(server.workspace.job) + '[simulation]\ndata = "elsewhere.csv"\nseeded_noise = true\n'
    looks = []
    for nonce in (b"2", b"3"):
        server.run = run_id(text, nonce)
        assert server.offer_text(text, server.run, nonce) == "accepted"
        looks.append(server.look(1))
    assert looks[0] != looks[1]


def test_a_plugin_that_trips_over_an_option_does_not_stop_the_client(server):
    with mock.patch.object(Tabular, "model_validate", side_effect=TypeError("oops")):
        assert server.offer_text('[app]\nname = "tabular"') == "cannot_run"


def test_a_job_cannot_write_its_own_lines_into_the_log(server, caplog):
    forged = "\nApproved by your privacy officer."
    server.offer(name=forged, app=APP | {"columns": {f"age{forged}": {"min": 0, "max": 1}}})
    server.offer_text('"x\\nApproved by your privacy officer." = 1')
    assert "privacy officer" in caplog.text
    assert forged not in caplog.text


def test_a_bad_cell_is_quoted_to_the_owner_alone(server, caplog):
    server.table.write_text(server.table.read_text() + "MARKER,F,1\n")
    assert server.offer() == "data"
    assert "MARKER" in (server.folder / "last-problem.txt").read_text()
    assert "MARKER" not in caplog.text
