import math

import numpy as np
import pandas as pd
import pytest
import torch

from fedcore.api import Histogram, InputError, Total
from fedcore.trusted.sums import PATIENTS
from tests.support.toy import toy_rows
from tests.support.worker import Rig, additions, app_with, examples_of, toy_examples

SUMS = {
    "inputs": Total(lambda inputs, _: inputs, size=4, bound=3.0),
    "bins": Histogram(lambda inputs, _: inputs[:, :2], size=6, picks=2),
}
APP = app_with(statistics=lambda self, private: SUMS)


def test_exact_sums_cover_every_batch_unclipped():
    inputs = torch.arange(1200 * 4).reshape(1200, 4).float() % 5
    values = Rig(APP).perform(examples_of(inputs, torch.zeros(1200)), "statistics").values
    assert {name: total.tolist() for name, total in values.items()} == {
        "inputs": [2400] * 4,
        "bins": [480] * 5 + [0],
        "": [1200],
        PATIENTS: [1200],
    }


def test_a_distinct_histogram_counts_each_patient_once_in_a_bin_across_batches():
    random = np.random.default_rng(0)
    inputs, units = random.integers(0, 40, (3000, 4)), random.zipf(1.5, 3000).astype(str).tolist()
    sums = {"bins": Histogram(lambda inputs, _: inputs[:, :2], size=40, picks=2, distinct=True)}
    rig = Rig(app_with(statistics=lambda self, private: sums))
    values = rig.perform(examples_of(torch.tensor(inputs).float(), torch.zeros(3000), units), "statistics").values
    expected = pd.DataFrame(inputs[:, :2]).assign(unit=units).melt("unit").groupby("value").unit.nunique()
    assert values["bins"].tolist() == expected.tolist() and units.count("1") > 1024
    assert rig.workspace.contract.clauses["statistics"].totals(values).repeats == 3000 - len(set(units))


@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize(
    ("row", "moved"), [([1, 2, 0, 0], math.sqrt(5)), ([1e9, 1e9, 0, 0], 3), ([-7, math.nan, 0, 0], 0)]
)
def test_one_unit_moves_each_sum_by_at_most_its_bound(row, moved, rows):
    rig, data = Rig(APP, privacy={}), toy_rows(600, 0)
    units = [f"p{row % 550}" for row in range(600)] if rows > 1 else None
    inputs = torch.cat([torch.tensor([row] * rows), data["inputs"]])
    more = rig.before_noise(
        examples_of(inputs, torch.zeros(600 + rows), units and ["new"] * rows + units), "statistics"
    )
    less = rig.before_noise(examples_of(**data, units=units), "statistics")
    gaps = [float((one - other).norm()) for one, other in zip(more, less, strict=True)]
    assert gaps == pytest.approx([moved, math.sqrt(2)])


def test_statistics_read_only_training_rows_and_metrics_only_test_rows():
    rig, own = Rig(APP, privacy={}), toy_examples(20)
    for task, sides in (("statistics", lambda other: (own, other)), ("evaluation", lambda other: (other, own))):
        results = [
            rig.perform(train, task, test=test) for train, test in map(sides, (toy_examples(5, 1), toy_examples(9, 2)))
        ]
        torch.testing.assert_close(results[0].values, results[1].values, rtol=0, atol=0)


def test_a_client_without_test_rows_still_answers_with_noise():
    outcome = Rig(privacy={}).perform(toy_examples(5), "evaluation", test=toy_examples(0))
    assert outcome.failure is None
    assert all(total.all() for total in outcome.values.values())


def test_statistics_reuse_the_noisy_count():
    outcome = Rig(APP, privacy={}).perform(toy_examples(50), "statistics")
    assert float(outcome.values[""]) == outcome.count != 50


def test_the_server_is_told_the_noise_that_its_clients_added():
    rig = Rig(APP, privacy={})
    with additions() as seen:
        values = rig.perform(toy_examples(5), "statistics", count=5.0).values
    noise = rig.workspace.contract.clauses["statistics"].totals(values, noises=9).noise
    assert list(noise.values()) == pytest.approx([3 * sigma for _, sigma in seen])


@pytest.mark.parametrize("bound", [None, 0, -1, math.inf, math.nan])
def test_a_sum_without_a_bound_is_refused_under_dp(bound):
    with pytest.raises(InputError, match='"loss" has no bound'):
        Rig(app_with(metrics=lambda self, private: {"loss": Total(self.loss, bound=bound)}), privacy={})


def test_a_unit_of_very_many_rows_is_summed_a_few_rows_at_a_time():
    def of(inputs, _):
        passes.append(len(inputs))
        return inputs

    passes, app = [], app_with(statistics=lambda self, private: {"inputs": Total(of, size=4, bound=3.0)})
    inputs = torch.tensor([[1.0, 0, 0, 0]] + [[0, 1, 0, 0]] * 900 + [[0, 0, 6, 0]] * 300)
    examples = examples_of(inputs, torch.zeros(1201), ["small"] + ["large"] * 1200)
    [found] = Rig(app, privacy={}).before_noise(examples, "statistics")
    assert found.tolist() == pytest.approx([1, 0.75, 0.75, 0]) and max(passes) <= 512
