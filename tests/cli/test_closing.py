import pytest

from tests.support.commands import fedcore


@pytest.mark.parametrize("held_out", [0, 0.2])
def test_a_run_that_ends_without_scores_says_so(project, held_out):
    result = fedcore("simulate", "job.toml", "--out", "run", "--set", f"app.test_fraction={held_out}")
    assert (result.status, "has no scores" in result.out) == (0, not held_out)
