import math

import pytest
from opacus.accountants.analysis.rdp import get_privacy_spent

from fedcore import Job
from fedcore.sweep.spending import Account, Charge, Cost, compose, cost_of
from tests.support.toy import Toy


class Grouped(Toy):
    person: str | None = None

    def describe_unit(self):
        return self.person


def cost(seed=0, simulation=None, patient=None, **privacy):
    source = simulation or {"data": "rows"}
    return cost_of(Job(seed=seed, app=Grouped(person=patient), privacy=privacy, simulation=source))


def said(*costs):
    return " ".join(Account(format=1, charges=[Charge(run="run", cost=each) for each in costs]).sentences())


def gaussian_delta(epsilon, mu):
    """The exact δ of a Gaussian mechanism (Balle and Wang, 2018, Theorem 8)."""

    def tail(x):
        return math.erfc(x / math.sqrt(2)) / 2

    return tail(epsilon / mu - mu / 2) - math.exp(epsilon) * tail(epsilon / mu + mu / 2)


def test_one_run_costs_its_own_epsilon():
    assert compose([cost(epsilon=2)])[0].epsilon == pytest.approx(2)


@pytest.mark.filterwarnings("ignore:Optimal order")
def test_equal_runs_add_up_as_opacus_has_it():
    one = cost(epsilon=1)
    expected, _ = get_privacy_spent(orders=[one.order], rdp=[9 * one.rdp], delta=1e-5)
    assert compose([one] * 9)[0].epsilon == pytest.approx(expected)


@pytest.mark.parametrize("epsilons", [[1] * 9, [0.1, 8], [0.5, 0.5, 4, 4], [0.05] * 40])
def test_the_total_holds_for_gaussians_that_use_each_whole_budget_and_is_below_the_sum(epsilons):
    costs = [cost(epsilon=epsilon) for epsilon in epsilons]
    [total] = compose(costs)
    mu = math.sqrt(sum(2 * each.rdp / each.order for each in costs))
    assert gaussian_delta(total.epsilon, mu) <= total.delta
    assert max(epsilons) < total.epsilon < sum(epsilons)


def test_there_is_no_total_if_a_run_had_no_dp_or_seeded_noise():
    assert "in total over the 2 runs" in said(cost(), cost(seed=1))
    assert said(None, None) == "Differential privacy: off in every run."
    text = said(cost(), None, cost(simulation={"data": "rows", "seeded_noise": True}))
    assert "NONE for the sweep as a whole, as 1 run had no DP and 1 run drew the noise from the seed" in text
    assert "1 private run would spend ε = 1," in text


def test_units_are_never_added_together():
    text = said(cost(), cost(patient="id"), cost(unit="client", noise="central"))
    assert "NONE" in text and text.count("1 private run would spend ε = 1,") == 3
    assert "NOT against the server" in text


def test_a_patient_in_the_words_of_0_1_0_is_the_tabular_apps_patient():
    app = {"name": "tabular", "label": "y", "objective": "regression", "columns": {"x": {}}, "patient": "id"}
    new = cost(patient=Job(app=app).app.describe_unit())
    old = Cost.model_validate(dict(new) | {"unit": 'patient, as "id" names them'})
    assert "in total over the 2 runs" in said(old, new)


def test_clients_are_one_unit_across_seeds_only_if_the_seed_does_not_make_them():
    assert "NONE" in said(cost(0, unit="client"), cost(1, unit="client"))
    real = {"data": "rows", "split_by": "site"}
    assert "for each client's whole data, in total" in said(cost(0, real, unit="client"), cost(1, real, unit="client"))
