import itertools

import numpy as np
import pytest
import torch
from pydantic import ValidationError
from scipy.stats import trim_mean

from fedcore import simulate
from fedcore.api import InputError
from fedcore.api.sections import Aggregation
from fedcore.server import robust
from fedcore.trusted.secagg.layout import Layout
from fedcore.trusted.stages.encoding import as_floats
from tests.support.toy import Toy, toy_job

METHODS = ["median", "trimmed_mean", "krum"]


def uploads_of(rows):
    """Each row is cut into two tensors."""
    encoding = Layout(floats={"a": (2, 2), "b": (rows.shape[1] - 4,)}).encoding(len(rows))
    vectors = [as_floats({"a": row[:4].reshape(2, 2), "b": row[4:]}, encoding) for row in torch.from_numpy(rows)]
    return [torch.from_numpy(vector.words().view(np.int32)) for vector in vectors], encoding


def combined(rows, **options):
    total = robust.combine(*uploads_of(rows), Aggregation(**options))
    return (torch.cat([total.values["a"].ravel(), total.values["b"]]) / total.weight).numpy()


def krum_scores(rows, faulty):
    """Blanchard et al. (2017), section 4, by trying every set of n − f − 2 others."""
    return [
        min(
            sum(np.sum((row - rows[other]) ** 2) for other in others)
            for others in itertools.combinations(set(range(len(rows))) - {own}, len(rows) - faulty - 2)
        )
        for own, row in enumerate(rows)
    ]


@pytest.mark.parametrize("count", [5, 6, 7, 10])
def test_each_method_gives_its_papers_result(count):
    rows = np.random.default_rng(count).normal(size=(count, 9)).astype(np.float32).astype(np.float64)
    faulty = -(-count // 5)
    assert combined(rows, method="median") == pytest.approx(np.median(rows, axis=0))
    assert combined(rows, method="trimmed_mean") == pytest.approx(trim_mean(rows, (faulty + 0.5) / count))
    faulty = {5: 1, 6: 1, 7: 2, 10: 2}[count]  # Krum needs n ≥ 2f + 3.
    order = np.argsort(krum_scores(rows, faulty))
    assert combined(rows, method="krum", chosen=1) == pytest.approx(rows[order[0]])
    assert combined(rows, method="krum") == pytest.approx(rows[order[: count - faulty]].mean(axis=0))


@pytest.mark.parametrize("method", METHODS)
def test_a_huge_update_costs_the_others_no_digits(method):
    rows = np.full((10, 70_000), 1e-20)
    rows[3], rows[4] = 1e300, -3e38
    np.testing.assert_allclose(combined(rows, method=method), rows[0], rtol=1e-6)


def test_an_upload_with_nan_or_of_another_size_is_not_used():
    [good, bad], encoding = uploads_of(np.array([[0.0] * 5, [0.0] * 4 + [np.nan]]))
    assert [robust.is_usable(words, encoding) for words in (good, bad, good[1:], good.float())] == [1, 0, 0, 0]


def loss_with(folder, method, **options):
    job = toy_job(folder, [40] * 10, rounds=8, aggregation={"method": method}, evaluation={"every": 8}, **options)
    return simulate(job).metrics["loss"]


@pytest.mark.parametrize("fault", ["flip", "noise"])
def test_robust_methods_learn_beside_faulty_clients_and_the_mean_does_not(tmp_path, fault):
    faults = {"simulation": {"faulty": 0.2, "fault": fault, "fault_scale": 30}, "train": {"lr": 0.2}}
    assert loss_with(tmp_path, "mean", **faults) > 2
    for method in METHODS:
        assert loss_with(tmp_path, method, **faults) < 0.05


def test_a_median_serves_a_server_optimiser_a_large_model_local_noise_and_dropouts(tmp_path):
    options = {"strategy": {"name": "fedadam"}, "privacy": {"epsilon": 50}, "app": Toy(hidden=100), "rounds": 6}
    faults = {"faulty": 0.2, "dropout": 0.1}
    run = simulate(toy_job(tmp_path, [100] * 6, aggregation={"method": "median"}, simulation=faults, **options))
    assert run.metrics["loss"] < 0.8  # Untrained, the clipped loss is 1.2.
    assert len(run.summary["faulty_clients"]) == 1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"privacy": {"unit": "client", "noise": "central"}}, "does not bound median"),
        ({"privacy": {"noise": "distributed"}}, "protects only a sum"),
        ({"strategy": {"name": "scaffold"}}, "assumes that the server takes the mean"),
        ({"aggregation": {"method": "krum"}}, 'krum needs 5.*or set aggregation.method = "median"'),
        ({"aggregation": {"method": "median", "faulty": 0.3}}, "has no effect"),
    ],
)
def test_an_unsound_pairing_is_refused(tmp_path, options, words):
    with pytest.raises((InputError, ValidationError), match=words):
        simulate(toy_job(tmp_path, **{"aggregation": {"method": "median"}} | options))
