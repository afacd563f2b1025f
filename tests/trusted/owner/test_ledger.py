from dataclasses import replace

import pytest

from fedcore.api.errors import InputError
from fedcore.trusted.client.effects import Charge, Release
from fedcore.trusted.owner.policy import Refusal
from fedcore.trusted.privacy.budget import Cost
from tests.support.forks import PROCESSES
from tests.support.ledgers import compete, open_ledger
from tests.trusted.privacy.test_composition import job

A, B = b"a" * 32, b"b" * 32
ONE = job(1)


@pytest.fixture
def path(tmp_path):
    open_ledger(tmp_path / "ledger.sqlite").create()
    return tmp_path / "ledger.sqlite"


def spend(ledger, run, planned=ONE, share=1.0):
    ledger.admit(run, "job", planned)
    ledger.charge(run, Charge(1, "update", Cost(train=share * planned.rdp)))
    ledger.release(run, Release(1, "update", 10, 3))


def test_one_and_one_fit_two_but_not_one_and_a_half(path):
    spend(open_ledger(path, 1.5), A)
    with pytest.raises(Refusal, match=r"needs ε = 1, and other jobs have taken 1 "):
        open_ledger(path, 1.5).admit(B, "job", ONE)
    spend(open_ledger(path, 2), B)
    assert open_ledger(path).epsilon_spent() == pytest.approx(2)


def test_each_data_set_has_its_own_budget(path):
    spend(open_ledger(path, 1), A)
    spend(other := open_ledger(path, 1, dataset="other"), B)
    assert other.statement()["other_datasets"] == ["patients"]


@pytest.mark.parametrize("budget", [None, 9])
def test_one_data_set_enters_a_run_twice_only_if_each_client_adds_all_of_its_noise(path, budget):
    shared = replace(ONE, assumes="the others add their shares")
    for client in ("a", "b"):
        spend(open_ledger(path, budget, client), A)
    spend(open_ledger(path, budget, "a"), B, shared)
    with pytest.raises(Refusal, match='"a" has joined this run with the same data set'):
        open_ledger(path, budget, "b").admit(B, "job", shared)
    spend(open_ledger(path, budget, "b", dataset="other"), B, shared)
    assert open_ledger(path).epsilon_spent() == pytest.approx(3)


def test_training_and_test_rows_each_get_the_whole_of_a_job(path):
    spend(ledger := open_ledger(path, 1), A)
    ledger.charge(A, Charge(1, "evaluation", Cost(test=ONE.rdp)))
    assert ledger.epsilon_spent() == pytest.approx(1)


def test_a_charge_over_the_budget_is_refused_and_leaves_no_trace(path):
    spend(ledger := open_ledger(path, 1), A)
    before = ledger.statement()
    with pytest.raises(Refusal):
        ledger.charge(A, Charge(2, "update", Cost(train=0.01)))
    assert ledger.statement() == before


def test_a_repeated_charge_is_free_only_if_nothing_left_since_the_first(path):
    ledger, charge = open_ledger(path), Charge(1, "update", Cost(train=0.1))
    ledger.admit(A, "job", ONE)
    ledger.charge(A, charge)
    once = ledger.epsilon_spent()
    ledger.charge(A, charge)
    assert ledger.epsilon_spent() == once
    ledger.release(A, Release(1, "update", 10, 3))
    ledger.charge(A, charge)
    assert ledger.epsilon_spent() == pytest.approx(once + 0.1)


def test_an_admitted_job_holds_its_budget_against_other_clients_until_it_closes(path):
    one, other = open_ledger(path, 1.6), open_ledger(path, 1.6, client="other")
    spend(one, A, share=0.1)
    assert other.statement()["epsilon_left"] == pytest.approx(0.6)
    with pytest.raises(Refusal, match="set aside"):
        other.admit(B, "job", ONE)
    one.close()
    other.admit(B, "job", ONE)
    with pytest.raises(Refusal):
        one.admit(A, "job", ONE)


def test_the_first_job_to_be_charged_settles_the_filter_even_if_it_began_with_an_evaluation(path, monkeypatch):
    ledger, seen = open_ledger(path, 10), []
    ledger.admit(B, "admitted first", job(2))
    ledger.admit(A, "charged first", ONE)
    ledger.charge(A, Charge(1, "evaluation", Cost(test=0.1)))
    monkeypatch.setattr("fedcore.trusted.owner.ledger.fits", lambda spends, *_: not seen.append(spends[0].order))
    ledger.charge(B, Charge(0, "count", Cost(train=0.1)))
    assert seen == [ONE.order]


@pytest.mark.parametrize("content", [None, b"", b"not a database" * 100])
def test_a_missing_or_damaged_ledger_is_never_taken_for_an_empty_one(path, content):
    path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises(InputError, match="Restore it from a backup"):
        open_ledger(path, 1).check(A, ONE)
    assert path.exists() == (content is not None)


def test_two_processes_cannot_overspend_one_ledger_or_lose_an_entry(path):
    start, small = PROCESSES.Barrier(2), job(0.1)
    rivals = [PROCESSES.Process(target=compete, args=(path, name, small, start)) for name in ("x", "y")]
    for rival in rivals:
        rival.start()
    for rival in rivals:
        rival.join(120)
        rival.kill()
    assert [rival.exitcode for rival in rivals] == [0, 0]
    statement = open_ledger(path).statement()
    assert len(statement["jobs"]) == len(statement["releases"]) == 25
    assert statement["epsilon_spent"] == pytest.approx(2.5)
