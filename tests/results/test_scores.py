import pytest
import torch

from fedcore.api import Totals
from fedcore.results.scores import spread
from tests.support.toy import Toy


class Share(Toy):
    def summarize(self, totals):
        return {"share": min(float(totals.sums["hits"]) / totals.rows, 1.0)}


@pytest.mark.parametrize(("hits", "least", "most"), [(50.0, 0.08, 0.12), (115.0, 0.04, 0.2)])
def test_a_score_that_noise_has_carried_past_its_limit_is_not_shown_as_exact(hits, least, most):
    totals = Totals(sums={"hits": torch.tensor([hits])}, rows=100.0, counted=100.0, noise={"hits": 10.0}, noises=1)
    assert least < spread(Share(), totals)["share"] < most
