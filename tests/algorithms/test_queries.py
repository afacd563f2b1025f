"""What each kind of query sums, and when it is asked."""

from unittest import mock

import numpy as np
import pytest
import torch

from fedcore import simulate
from fedcore.api import (
    Algorithm,
    ClientQuery,
    Histogram,
    InputError,
    LocalTraining,
    Outer,
    Query,
    RunError,
    State,
    Total,
)
from fedcore.trusted.contract import Contract
from fedcore.trusted.privacy.noise import Noise
from tests.support.algorithms import ROWS, asking, counting, job_of, pooled, totals_of
from tests.support.toy import WIDTH, Toy, toy_job, toy_rows

MASKS = {"masks": True}


@pytest.fixture
def no_noise():
    with (
        mock.patch.object(Noise, "skellam", lambda self, shape, variance: torch.zeros(shape)),
        mock.patch.object(Noise, "add", lambda self, value, sigma: value.double()),
    ):
        yield


def patients():
    """Each client's rows, in which patients of 1 to 4 rows are mixed; and every row's patient."""
    units = [torch.tensor([3, 2, 1, 0, 3, 2, 1, 3, 2, 3]) + 4 * number for number in range(3)]
    return [toy_rows(10, seed) | {"units": own} for seed, own in enumerate(units)], torch.cat(units).numpy()


def clipped(rows, bound):
    return rows * bound / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), bound)


def products(given, inputs, targets):
    """The second row is all zeros for some examples, which then have no length to divide by."""
    right = inputs[:, :2].relu()
    return {"outer": Outer(inputs, right), "formed": inputs.double()[:, :, None] * right[:, None]}


def products_of(inputs):
    return np.einsum("ni,nj->nij", inputs, inputs[:, :2].clip(0)).reshape(len(inputs), -1)


PRODUCTS = Query(products, dict.fromkeys(("outer", "formed"), Total(size=2 * WIDTH, bound=1.5)))


def bins(given, inputs, targets):
    return dict.fromkeys(("rows", "patients"), (inputs[:, :2] > 0).sum(1))


BINS = Query(bins, {"rows": Histogram(size=3), "patients": Histogram(size=3, distinct=True)})


def median(given, inputs, targets):
    return {"median": inputs.double().quantile(0.5, dim=0)}


MEDIAN = ClientQuery(median, {"median": Total(size=WIDTH, bound=0.7)})
MEDIANS = np.array([np.median(toy_rows(count, seed)["inputs"].double(), 0) for seed, count in enumerate(ROWS)])


@pytest.mark.parametrize("masks", [True, False])
def test_without_dp_outer_products_are_summed_exactly_and_never_clipped(tmp_path, masks):
    totals = totals_of(tmp_path, PRODUCTS, patients()[0], simulation={"masks": masks})
    for total in totals.sums.values():
        assert total.dtype == torch.float64
        np.testing.assert_allclose(total, products_of(pooled([10] * 3)[0]).sum(0), rtol=1e-12)
    assert (totals.rows, totals.clients, totals.noise) == (30, 3, {"outer": 0, "formed": 0})
    assert totals.min_cell == toy_job(tmp_path).stats.min_cell > 1


@pytest.mark.parametrize("noise", ["local", "distributed"])
def test_under_dp_a_patient_adds_the_mean_of_their_clipped_outer_products(tmp_path, no_noise, noise):
    (clients, units), rows = patients(), products_of(pooled([10] * 3)[0])
    lengths = np.linalg.norm(rows, axis=1)
    assert (lengths == 0).any() and (lengths > 1.5).any() and ((lengths > 0) & (lengths < 1.5)).any()
    expected = sum(clipped(rows, 1.5)[units == unit].mean(0) for unit in range(12))
    totals = totals_of(tmp_path, PRODUCTS, clients, privacy={"noise": noise})
    for total in totals.sums.values():
        np.testing.assert_allclose(total, expected, atol=1e-3)
    assert (totals.rows, totals.min_cell) == (pytest.approx(12, abs=1e-3), 0)


def test_a_histogram_counts_rows_or_patients_and_under_dp_each_patient_adds_one_in_all(tmp_path, no_noise):
    clients, units = patients()
    by_patient = np.zeros((12, 3))
    np.add.at(by_patient, (units, (pooled([10] * 3)[0][:, :2] > 0).sum(1)), 1)
    exact = totals_of(tmp_path, BINS, clients, simulation=MASKS).sums
    assert exact["rows"].tolist() == by_patient.sum(0).tolist()
    assert exact["patients"].tolist() == (by_patient > 0).sum(0).tolist() != exact["rows"].tolist()
    for total in totals_of(tmp_path, BINS, clients, privacy={}).sums.values():
        np.testing.assert_allclose(total, (by_patient / by_patient.sum(1, keepdims=True)).sum(0))


@pytest.mark.parametrize("noise", ["local", "distributed"])
def test_the_noise_in_a_sum_is_as_large_as_its_totals_say(tmp_path, noise):
    zeros = Query(lambda _, inputs, __: {"zeros": torch.zeros(len(inputs), 2000)}, {"zeros": Total(size=2000, bound=2)})
    totals = totals_of(tmp_path, zeros, privacy={"noise": noise}, simulation=MASKS)
    assert float(totals.sums["zeros"].std()) == pytest.approx(totals.noise["zeros"], rel=0.06)


def test_noise_follows_the_bound_the_times_and_the_shares(tmp_path):
    """A Gaussian's cost is 1 / σ², so σ is proportional to bound × √(times / share)."""
    pair = {"n": Total(bound=1.0, share=3), "other": Total(bound=2.0)}
    queries = {
        "usual": counting(),
        "once": counting(times=1),
        "rich": counting(share=0.4),
        "pair": Query(None, pair),
        "counts": counting(rows_share=0.5),
    }
    job = job_of(tmp_path, asking(queries)[0], rounds=4, privacy={"noise": "distributed"})
    sigmas = {name: clause.pipeline.payload.sigmas for name, clause in Contract.of(job).clauses.items()}
    found = [sigmas[name]["n"] for name in ("once", "rich", "pair", "counts")] + [sigmas["pair"]["other"]]
    expected = np.sqrt([1 / 4, 0.15 / 0.4, 4 / 3, 0.9 / 0.5, 2**2 * 4])
    np.testing.assert_allclose(np.array(found) / sigmas["usual"]["n"], expected, rtol=0.01)


def test_a_client_query_gets_all_of_a_clients_rows_at_once(tmp_path):
    rows = (600, 20, 16)
    expected = sum(np.median(toy_rows(count, seed)["inputs"].double(), 0) for seed, count in enumerate(rows))
    totals = totals_of(tmp_path, MEDIAN, rows, simulation=MASKS)
    np.testing.assert_allclose(totals.sums["median"], expected, rtol=1e-12)
    assert (totals.rows, totals.clients) == (sum(rows), 3)


@pytest.mark.parametrize("noise", ["distributed", "central"])
def test_under_client_level_dp_each_clients_value_is_clipped_whole(tmp_path, no_noise, noise):
    assert not np.allclose(clipped(MEDIANS, 0.7), MEDIANS)
    totals = totals_of(tmp_path, MEDIAN, privacy={"unit": "client", "noise": noise})
    np.testing.assert_allclose(totals.sums["median"], clipped(MEDIANS, 0.7).sum(0), atol=1e-3)
    assert totals.rows == pytest.approx(3, abs=1e-3)


@pytest.mark.parametrize("noise", ["local", "distributed"])
def test_a_client_query_is_refused_under_record_level_dp(tmp_path, noise):
    with pytest.raises(InputError, match=r"privacy\.unit: .* one value of a whole client"):
        totals_of(tmp_path, MEDIAN, privacy={"noise": noise})


class Averaging(Algorithm):
    trains_network = True

    def queries(self):
        return {"update": LocalTraining()}

    def update(self, state, query, totals):
        return State({name: (t + totals.mean["delta"][name]).to(t.dtype) for name, t in state.model.items()})


@pytest.mark.parametrize(
    "options", [{}, {"strategy": {"name": "fedprox", "mu": 2}}, {"privacy": {"unit": "client", "noise": "central"}}]
)
def test_local_training_that_adds_the_mean_change_is_the_built_in_training(tmp_path, options):
    options = options | {"train": {"lr": 0.1, "batch_size": 4}, "simulation": MASKS}
    own, usual = (simulate(job_of(tmp_path, algorithm, **options)) for algorithm in (Averaging(), None))
    torch.testing.assert_close(own.model.state_dict(), usual.model.state_dict())
    assert own.metrics == pytest.approx(usual.metrics) and own.metrics


def test_local_training_is_refused_under_record_level_distributed_noise(tmp_path):
    with pytest.raises(InputError, match=r"privacy\.noise: Averaging trains on the clients"):
        simulate(job_of(tmp_path, Averaging(), privacy={"noise": "distributed"}))


@pytest.mark.parametrize("masks", [True, False])
def test_each_round_asks_the_queries_that_are_due_in_their_order(tmp_path, masks):
    queries = {"z": counting(), "twice": counting(times=2), "third": counting(every=3), "a": counting(first=True)}
    algorithm, seen = asking(queries)
    run = simulate(job_of(tmp_path, algorithm, rounds=5, simulation={"masks": masks}))
    assert " ".join(name for name, _ in seen) == "a z twice z twice z third z z third"
    assert (run.summary["rounds"], run.summary["skipped_rounds"]) == (5, 0)


def test_rows_are_held_out_only_for_a_query_that_reads_them(tmp_path):
    assert totals_of(tmp_path, counting(), app=Toy(test_fraction=0.3)).sums["n"] == sum(ROWS)
    algorithm, seen = asking({"train": counting(), "test": counting(rows="test")})
    run = simulate(job_of(tmp_path, algorithm, rounds=1, app=Toy(test_fraction=0.3)))
    train, test = (float(totals.sums["n"]) for _, totals in seen)
    assert train + test == sum(ROWS) and 0 < test < train
    assert run.metrics == {}


def test_an_optional_query_takes_a_sample_until_the_last_round_and_a_step_takes_everyone(tmp_path):
    algorithm, seen = asking({"step": counting(), "look": counting(optional=True)})
    simulate(job_of(tmp_path, algorithm, [10] * 5, rounds=2, cohort={"size": 3}))
    assert [(name, totals.clients) for name, totals in seen] == [("step", 5), ("look", 3), ("step", 5), ("look", 5)]


def test_the_run_goes_on_when_an_optional_query_fails(tmp_path):
    infinite = Query(lambda _, inputs, __: {"n": inputs[:, 0] / 0}, {"n": Total()}, optional=True)
    algorithm, seen = asking({"look": infinite, "step": counting()})
    assert simulate(job_of(tmp_path, algorithm)).summary["status"] == "completed"
    assert [name for name, _ in seen] == ["step"] * 3


@pytest.mark.parametrize(
    "mixed",
    [
        lambda inputs: inputs - inputs.mean(0),
        lambda inputs: inputs.flip(0),
        lambda inputs: inputs * len(inputs),
        lambda inputs: Outer(inputs[:, :2], inputs[:, :2].cumsum(0)),
    ],
    ids=["centred", "reordered", "counted", "outer"],
)
def test_a_function_that_mixes_examples_is_refused_under_record_level_dp(tmp_path, mixed):
    query = Query(lambda _, inputs, __: {"mixed": mixed(inputs)}, {"mixed": Total(size=WIDTH, bound=1.0)})
    with pytest.raises(InputError, match="depends on the other examples"):
        totals_of(tmp_path, query, privacy={})


def test_a_function_that_mixes_examples_only_for_a_later_state_is_refused_then(tmp_path, caplog):
    def rows(given, inputs, targets):
        return {"n": targets - given.model["mix"] * targets.mean()}

    class Later(Algorithm):
        def queries(self):
            return {"step": Query(rows, {"n": Total(bound=1.0)})}

        def init(self, start):
            return State({"mix": torch.tensor(0.0)})

        def update(self, state, query, totals):
            return State({"mix": torch.tensor(1.0)})

    with pytest.raises(RunError, match="Round 2 fell short"):
        simulate(job_of(tmp_path, Later(), privacy={}, cohort={"retries": 0}, simulation=MASKS))
    assert "depends on the other examples" in caplog.text


def test_under_dp_an_example_that_fails_adds_nothing_and_the_server_is_not_told(tmp_path, no_noise):
    def fussy(given, inputs, targets):
        if (targets > 100).any():
            raise ValueError("too large")
        return {"n": torch.ones(len(targets))}

    clients = [toy_rows(count, seed) for seed, count in enumerate(ROWS)]
    clients[0]["targets"][5] = 1000
    totals = totals_of(tmp_path, Query(fussy, {"n": Total(bound=1.0)}), clients, privacy={}, simulation=MASKS)
    assert (float(totals.sums["n"]), totals.rows, totals.clients) == (sum(ROWS) - 1, sum(ROWS), 3)
