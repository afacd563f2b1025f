import pytest
import torch

from fedcore.aggregation.survey import ROWS, Survey, spread
from fedcore.api import Total
from tests.support.toy import Toy


class Share(Toy):
    def summarize(self, totals):
        return {"share": min(float(totals.sums["hits"]) / totals.rows, 1.0)}


@pytest.mark.parametrize(("hits", "least", "most"), [(50.0, 0.08, 0.12), (115.0, 0.04, 0.2)])
def test_a_score_that_noise_has_carried_past_its_limit_is_not_shown_as_exact(hits, least, most):
    survey = Survey({"hits": Total(bound=1)}, sigmas={"hits": 10.0, ROWS: 0.0})
    values = {"hits": torch.tensor([hits]), ROWS: torch.tensor([100.0])}
    assert least < spread(Share(), survey, values, noises=1)["share"] < most
