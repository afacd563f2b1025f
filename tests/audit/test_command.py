import json

import pytest

from tests.audit import faults
from tests.support.commands import fedcore

JOB = """
rounds = 2
[app]
name = "tabular"
label = "y"
columns = { x = { min = 0, max = 10 }, y = { values = [0, 1] } }
[simulation]
data = "rows.csv"
seeded_noise = true
"""
PRIVATE = ("--set", "privacy.epsilon=1")


@pytest.fixture
def job(tmp_path):
    (tmp_path / "rows.csv").write_text("x,y\n" + "".join(f"{row / 20},{row % 2}\n" for row in range(200)))
    (tmp_path / "job.toml").write_text(JOB)
    return tmp_path / "job.toml"


def test_it_shows_the_bound_beside_the_claim_and_says_what_was_not_tested(job):
    result = fedcore("audit", job, *PRIVATE, "--canaries", 300, "--confidence", 0.99)
    assert result.status == 0
    for words in ("ε = 1 at", "with 99% confidence", "never that it is true", "metrics", "where the job has 5"):
        assert words in result.out
    assert "could not have failed" not in result.err


def test_a_bound_over_the_claim_exits_with_1_and_still_prints_json(job, monkeypatch):
    faults.no_clipping(monkeypatch)
    result = fedcore("audit", job, *PRIVATE, "--canaries", 300, "--json")
    found = json.loads(result.out)
    assert (result.status, found["refuted"], found["confidence"]) == (1, True, 0.95)
    assert found["epsilon"] < found["lower_bound"] <= found["ceiling"]


def test_an_audit_too_small_to_fail_says_so(job):
    result = fedcore("audit", job, "--set", "privacy.epsilon=8", "--canaries", 20)
    assert result.status == 0
    assert "could not have failed" in result.err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((), "no differential privacy"),
        ((*PRIVATE, "--canaries", 0), "--canaries"),
        ((*PRIVATE, "--confidence", 95), "Write 95% as 0.95"),
        ((*PRIVATE, "--confidence", "nan"), "--confidence"),
        ((*PRIVATE, "--set", "task=stats"), "attacks training"),
    ],
)
def test_bad_input_exits_with_2(job, arguments, words):
    result = fedcore("audit", job, *arguments)
    assert (result.status, result.out) == (2, "")
    assert words in result.err
