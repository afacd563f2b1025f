"""`fedcore predict` with an algorithm's own columns and options."""

import pytest
import torch

from tests.report.published import Published
from tests.support.commands import fedcore
from tests.support.deployment import Federation
from tests.support.packages import on_the_path, register


class Risks(Published):
    def predict(self, model, inputs):
        return {"prediction": torch.full((len(inputs),), self.horizon)}


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fitted")
    register(folder / "site", "risks", {"fedcore.algorithms": {"risks": f"{__name__}:Risks"}})
    with on_the_path(folder / "site"), Federation(folder) as federation:
        table = federation.table("a")
        job = federation.job_file(algorithm={"name": "risks"}, train={})
        data = f"simulation={{data={str(table)!r},clients=3}}"
        result = fedcore("simulate", job, "--out", folder / "run", "--set", data)
        assert result.status == 0, result.err
        yield folder / "run", table, result.out


def test_the_app_scores_the_model_and_the_closing_lines_name_the_files(fitted):
    run, _, out = fitted
    assert "auroc" in out and f"{run / 'estimates.csv'}, {run / 'curves.csv'}" in out


@pytest.mark.parametrize(("options", "risk"), [((), "1.0"), (("--set", "algorithm.horizon=365"), "365.0")])
def test_the_algorithms_own_predict_gives_the_columns_under_the_options_set(fitted, options, risk):
    assert fedcore("predict", *fitted[:2], *options).out.split() == ["prediction", *[risk] * 60]


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        *((each, "Only an option") for each in ("app.label=age", "algorithm={}", 'algorithm."name"=sgd', "seed=1")),
        ("algorithm.horizn=3", "horizon"),
        ("algorithm.horizon=soon", "horizon"),
        ("algorithm.horizon", "KEY=VALUE"),
    ],
)
def test_nothing_else_can_be_set(fitted, assignment, message):
    result = fedcore("predict", *fitted[:2], "--set", assignment)
    assert (result.status, result.out) == (2, "") and message in result.err
