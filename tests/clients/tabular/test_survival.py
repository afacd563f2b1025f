import numpy as np
import pandas as pd
import pytest
import torch
from pydantic import ValidationError
from scipy.optimize import minimize

from fedcore import Job, simulate
from fedcore.api import InputError
from fedcore.simulation import population
from fedcore_clients.tabular import Tabular

COLUMNS = {"age": {"min": 20, "max": 100}, "arm": {"values": ["control", "drug"]}}


def survival(**time):
    return Tabular(label="died", objective="survival", time="days", columns=COLUMNS | {"days": time})


def patients(rows, seed=0, follow_up=1500):
    """Weibull times, with a hazard ratio of 1.05 a year and of 0.5 for the drug."""
    random = np.random.default_rng(seed)
    age, drug = random.normal(60, 12, rows).clip(20, 100), random.random(rows) < 0.5
    risk = np.log(1.05) * (age - 60) + np.log(0.5) * (drug - 0.5)
    event, end = 700 * (random.exponential(size=rows) / np.exp(risk)) ** (1 / 1.4), random.uniform(0, follow_up, rows)
    table = {"age": age, "arm": np.where(drug, "drug", "control"), "risk": risk}
    return pd.DataFrame(table).assign(died=(event < end).astype(int), days=np.minimum(event, end))


def harrell(table, risks):
    right = pairs = 0
    days, died, risks = table.days.to_numpy(), table.died.to_numpy(), np.asarray(risks)
    for row in np.flatnonzero(died):
        others = risks[(days > days[row]) | ((days == days[row]) & (died == 0))]
        right, pairs = right + (others < risks[row]).sum() + (others == risks[row]).sum() / 2, pairs + len(others)
    return right / pairs


def cox(table):
    """The log hazard ratios that maximise the pooled partial likelihood. There are no ties."""
    table = table.sort_values("days", ascending=False)
    inputs = np.column_stack([table.age - 60, table.arm == "drug"])

    def loss(slopes):
        return (np.logaddexp.accumulate(inputs @ slopes) - inputs @ slopes)[table.died == 1].mean()

    return minimize(loss, [0, 0]).x


@pytest.fixture
def totals_of(add_up):
    """The sums for the true risk, on intervals fitted to the same rows."""

    def totals_of(app, table, noise=0.0, seed=0):
        inputs, targets = torch.zeros(len(table), 2), torch.tensor(table[["died", "days"]].to_numpy("float32"))
        model = app.model()
        model.load_state_dict(
            app.prepare(add_up(app.statistics(noise > 0), inputs, targets, noise, seed)), strict=False
        )
        outputs = model.head(torch.tensor(table[["risk"]].to_numpy("float32"))).detach()
        return add_up(app.metrics(noise > 0), outputs, targets, noise, seed)

    return totals_of


@pytest.mark.parametrize("follow_up", [200, 1500, 1e6], ids=["rare events", "some censored", "none censored"])
@pytest.mark.parametrize("recorded", [lambda days: days, lambda days: days * 86400, lambda days: np.ceil(days / 90)])
def test_the_c_index_from_sums_is_harrells(totals_of, follow_up, recorded):
    table = patients(2000, follow_up=follow_up).assign(days=lambda table: recorded(table.days))
    scores = survival().summarize(totals_of(survival(), table))
    assert scores["c_index"] == pytest.approx(harrell(table, table.risk), abs=0.003)


def test_the_private_c_index_is_close_on_average(totals_of):
    app, table = survival(max=1500), patients(3000)
    draws = [app.summarize(totals_of(app, table, 8.0, seed))["c_index"] for seed in range(60)]
    assert np.mean(draws) == pytest.approx(harrell(table, table.risk), abs=0.015)


def test_the_c_index_interval_is_as_wide_as_samples_vary(totals_of):
    app, samples = survival(), [patients(300, seed) for seed in range(200)]
    spread = np.std([harrell(table, table.risk) for table in samples])
    widths = [np.diff(app.intervals(totals_of(app, table))["c_index"]) for table in samples[:10]]
    assert np.mean(widths) / 2 / 1.96 == pytest.approx(spread, rel=0.15)


@pytest.mark.parametrize(("privacy", "rounds", "slack"), [(None, 30, 0.06), ({"epsilon": 3}, 12, 0.3)])
def test_hazard_ratios_are_those_of_a_pooled_cox_model(save, privacy, rounds, slack):
    app, table = survival(max=1500), patients(2400)
    simulation = {"data": save(table), "clients": 3, "seeded_noise": True}
    options = {"aggregation": {"method": "mean"}, "evaluation": {"every": rounds}, "privacy": privacy}
    job = Job(rounds=rounds, app=app, simulation=simulation, **options)
    run, trained = simulate(job), torch.cat([data.train.rows for data in population.load(job).values()])
    exhibits = {exhibit["title"]: exhibit for exhibit in run.exhibits}
    base, *changed = run.model(torch.tensor([[60.0, 0], [61, 0], [60, 1]]))[:, 0].tolist()
    assert np.subtract(changed, base) == pytest.approx(cox(table.iloc[trained.tolist()]), rel=slack)
    risks = app.predict(run.model, save(table[list(COLUMNS)], "new.csv"))[0]["prediction"]
    assert harrell(table, risks) > harrell(table, table.risk) - 0.01
    assert run.summary["intervals"]["c_index"][0] < harrell(table, risks) < run.summary["intervals"]["c_index"][1]
    curve, typical = exhibits["Baseline survival"], np.exp(np.mean(risks))
    assert np.interp(700, curve["x"], curve["y"]) ** typical == pytest.approx(np.exp(-1), abs=0.03 + slack / 4)


@pytest.mark.parametrize("change", [{"died": 0}, {"days": 0}, {"days": 30, "died": 1}])
def test_data_with_no_order_trains_and_has_no_c_index(save, change):
    path = save(patients(200).assign(**{"died": 1} | change))
    # Passed as data, since a file with no event at all is refused.
    run = simulate(Job(rounds=2, app=survival(), aggregation={"method": "mean"}), data=survival().load(path))
    assert list(run.metrics) == ["loss"]


def test_a_few_events_are_not_counted_in_the_results(totals_of):
    app, table = survival(), patients(60).assign(died=[1] * 3 + [0] * 57)
    for min_cell, counts in ((5, ["*", "*"]), (3, [3, 57])):
        _, outcomes = app.exhibits(app.model(), totals_of(app, table), min_cell)
        assert [count for _, count in outcomes.rows] == counts


def test_an_event_after_the_longest_time_is_censored_there_and_a_row_with_no_time_is_left_out(save):
    data = survival(max=100).load(save("age,arm,died,days\n50,drug,yes,100\n50,drug,yes,101\n50,drug,no,\n"))
    assert data.examples.tensors[1].tolist() == [[1, 100], [0, 100]]
    assert "censored there" in str(data.notes) and 'no "days"' in " ".join(data.notes)


def test_a_negative_time_names_its_line(save):
    with pytest.raises(InputError, match='line 3, column "days": the time is negative'):
        survival().load(save("age,arm,died,days\n50,drug,1,4\n50,drug,1,-4\n"))


def test_privacy_needs_a_longest_time_and_a_policy_is_told_of_the_column():
    with pytest.raises(InputError, match=r"days = \{ min = 0, max = LONGEST \}"):
        survival().statistics(True)
    assert sorted(survival().reads()) == ["age", "arm", "days", "died"]


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"objective": "survival"}, "Add time"),
        ({"time": "days"}, "no effect"),
        ({"objective": "survival", "time": "DIED"}, "cannot also be"),
        ({"objective": "survival", "time": "arm"}, "a number from 0 up"),
    ],
)
def test_a_job_that_misuses_time_is_refused(options, advice):
    with pytest.raises(ValidationError, match=advice):
        Tabular(label="died", columns=COLUMNS, **options)
