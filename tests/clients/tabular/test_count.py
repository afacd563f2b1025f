import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import PoissonRegressor
from sklearn.metrics import d2_tweedie_score, mean_poisson_deviance

from fedcore import Job, simulate
from fedcore.api import Feature, InputError
from fedcore.simulation import population
from fedcore_clients.schemas.table import TableSchema
from fedcore_clients.tabular import Tabular
from tests.support.table_one import MEAN, to_its_digits

COLUMNS = {"age": {"min": 20, "max": 100}, "arm": {"values": ["control", "drug"]}}
RANGES = {"falls": {"max": 30}, "years": {"max": 3}}


def count(exposure="years", **columns):
    return Tabular(label="falls", objective="count", exposure=exposure, columns=COLUMNS | columns)


def patients(rows, rate=0.5, seed=0):
    random = np.random.default_rng(seed)
    age, drug, years = (
        random.normal(60, 12, rows).clip(20, 100),
        random.random(rows) < 0.5,
        random.uniform(0.1, 3, rows),
    )
    rates = rate * np.exp(0.04 * (age - 60) - 0.5 * drug)
    table = {"age": age, "arm": np.where(drug, "drug", "control"), "years": years, "rate": rates}
    return pd.DataFrame(table).assign(falls=random.poisson(rates * years))


@pytest.fixture
def totals_of(add_up):
    def totals_of(app, table, noise=0.0):
        outputs, targets = torch.tensor(table[["rate"]].to_numpy()).log(), table[["falls", "years"]].to_numpy("float32")
        return add_up(app.metrics(noise > 0), outputs, torch.tensor(targets), noise)

    return totals_of


@pytest.mark.parametrize(
    ("rows", "rate", "privacy", "slack"),
    [(3000, 0.1, None, 0.1), (2000, 500, None, 0.02), (6000, 0.5, {"epsilon": 3, "noise": "distributed"}, 0.15)],
)
def test_default_training_comes_near_the_pooled_poisson_fit(save, rows, rate, privacy, slack):
    table, app = patients(rows, rate), count(**RANGES) if privacy else count()
    job = Job(app=app, privacy=privacy, simulation={"data": save(table), "clients": 3})
    run, trained = simulate(job), table.iloc[torch.cat([data.train.rows for data in population.load(job).values()])]
    fit = PoissonRegressor(alpha=0, solver="newton-cholesky")
    fit.fit(np.column_stack([trained.age, trained.arm == "drug"]), trained.falls / trained.years, trained.years)
    new = save("age,arm,years\n60,control,2\n70,control,20\n60,drug,0.5\n", "new.csv")
    predicted, rates = app.predict(run.model, new)[0], fit.predict([[60, 0], [70, 0], [60, 1]])
    assert predicted["rate"] == pytest.approx(rates, rel=slack)
    assert predicted["prediction"] == pytest.approx(rates * [2, 20, 0.5], rel=slack)
    low, high = run.summary["intervals"]["deviance"]
    assert low < run.metrics["deviance"] < high


def test_the_scores_from_sums_are_those_of_scikit_learn(totals_of):
    table = patients(500)
    expected = table.rate * table.years
    deviance = mean_poisson_deviance(table.falls, expected)
    # Weighted by exposure, the deviance of rates is that of counts.
    d2 = d2_tweedie_score(table.falls / table.years, table.rate, sample_weight=table.years, power=1)
    errors = (expected - table.falls).abs()
    assert count().summarize(totals_of(count(), table)) == pytest.approx(
        {"deviance": deviance, "d2": d2, "mae": errors.mean(), "rmse": (errors**2).mean() ** 0.5}, rel=1e-5
    )


def test_the_intervals_cover_the_scores_of_a_whole_population(totals_of):
    app = count()
    truth = app.summarize(totals_of(app, patients(100_000, seed=999)))
    intervals = [app.intervals(totals_of(app, patients(500, seed=seed))) for seed in range(200)]
    for name, score in truth.items():
        assert 0.9 <= np.mean([each[name][0] <= score <= each[name][1] for each in intervals]) <= 0.99, name


@pytest.mark.parametrize("columns", [{}, {"falls": {"min": 0, "max": 9}, "years": {"min": 1, "max": 9}}])
@pytest.mark.parametrize(
    ("cells", "message"),
    [("-1,1", '"falls": the count is'), ("1.5,1", '"falls": the count is'), ("1,0", '"years": the exposure is')],
)
def test_an_impossible_count_or_exposure_names_its_line_or_under_dp_is_absent(save, columns, cells, message):
    app, path = count(**columns), save(f"age,arm,falls,years\n50,drug,2,3\n50,drug,{cells}\n")
    with pytest.raises(InputError, match=f"line 3, column {message}"):
        app.load(path)
    schema = TableSchema(patient=False, columns={name: {"kind": "number"} for name in ("age", "arm", "falls", "years")})
    assert app.bind(schema, True).load(path).examples.tensors[1].tolist() == [[2, 3]]
    assert sorted(app.bind(schema, True).readable(path).values()) == [0.5, 1, 1, 1]


def test_a_count_with_no_range_is_not_clamped_but_privacy_needs_one(save):
    app = count(None)
    assert app.load(save("age,arm,falls\n50,drug,9999\n")).examples.tensors[1].tolist() == [[9999, 1]]
    assert count(**RANGES).target().columns == {"falls": Feature(range=(0, 30)), "years": Feature(range=(0, 3))}
    with pytest.raises(InputError, match=r"years = \{ min = 0, max = HIGHEST"):
        count(falls={"max": 9}).statistics(True)


def test_a_row_with_no_exposure_gets_a_rate_alone(save):
    app = count()
    columns, notes = app.predict(app.model(), save("age,arm,years\n50,drug,2\n50,drug,\n"))
    assert columns == {"prediction": [2, None], "rate": [1, 1]} and "only the rate for 1 row" in notes[-1]
    columns, notes = app.predict(app.model(), save("age,arm\n50,drug\n"))
    assert columns == {"prediction": [1], "rate": [1]} and "exposure of 1" in notes[-1]


@pytest.mark.parametrize("exposure", ["years", None])
def test_table_one_has_the_means_of_the_count_and_each_number(save, add_up, exposure):
    app, table = count(exposure), patients(300)
    totals = add_up(app.description(False), *app.load(save(table)).examples.tensors)
    means = {name: to_its_digits(cell)[0] for name, level, cell in app.tabulate(totals, 0)[0].rows if level == MEAN}
    assert means == table[["falls", "age", *filter(None, [exposure])]].mean().to_dict()
