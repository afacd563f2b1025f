import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.optimize import linprog

from fedcore.api import Total
from fedcore_clients.scores.suppression import hidden
from fedcore_clients.tabular import Tabular

COLUMNS = {"age": {"min": 20, "max": 90}, "ratio": {"min": 0, "max": 1}, "cost": {}, "ward": {"values": list("abc")}}


@pytest.fixture
def describe(add_up, save):
    """The tables by the first word of their titles."""

    def describe(table, min_cell, noise=0.0, seed=0, columns=COLUMNS, **options):
        app = Tabular(label="y", columns={name: columns[name] for name in table if name in columns}, **options)
        totals = add_up(app.description(noise > 0), *app.load(save(table)).examples.tensors, noise, seed)
        tables = app.tabulate(totals, min_cell)
        return {
            each.title.split(",")[0]: pd.DataFrame(each.rows, columns=each.columns, dtype=object) for each in tables
        }

    return describe


def patients(rows):
    random = np.random.default_rng(0)
    table = {
        "age": random.integers(10, 100, rows),
        "ratio": random.integers(0, 11, rows) / 10,
        "cost": random.lognormal(8, 1, rows).round(2),
        "ward": random.choice(list("abc"), rows),
        "y": random.integers(0, 2, rows),
    }
    return pd.DataFrame(table).mask(random.random((rows, 5)) < 0.1)


def test_every_figure_equals_pandas(describe):
    table = patients(1000)
    shown = describe(table, 5)
    table = table.dropna(subset="y").assign(age=lambda table: table.age.clip(20, 90))
    assert shown["Rows"]["Rows"].tolist() == [len(table)]
    groups = {"All": table, "y = 0": table[table.y == 0], "y = 1": table[table.y == 1]}
    assert len(shown["Numbers"]) == 9
    for name, group, *figures in shown["Numbers"].to_numpy():
        cells = groups[group][name]
        expected = [cells.mean(), cells.std(), cells.isna().sum(), round(100 * cells.isna().mean(), 1)]
        assert figures == pytest.approx(expected, rel=1e-6)
    for group, rows in groups.items():
        wards = shown["Categories"].query("Column == 'ward'").set_index("Value")[group]
        assert wards.to_dict() == rows.ward.fillna("(missing)").value_counts().to_dict()
        ages, ratios, costs = (shown["Histograms"].query(f"Column == '{name}'") for name in ("age", "ratio", "cost"))
        assert ages[group].tolist()[:-1] == np.histogram(rows.age.dropna(), range(20, 91, 10))[0].tolist()
        assert ratios[group].tolist()[:-1] == np.histogram((10 * rows.ratio.dropna()).round(), range(11))[0].tolist()
        edges = [-np.inf, *(float(name.split()[0]) for name in costs.Range[1:-1]), np.inf]
        assert 5 < len(edges) <= 12
        assert costs[group].tolist()[:-1] == np.histogram(rows.cost.dropna(), edges)[0].tolist()


def test_a_regression_label_and_a_survival_time_are_described(describe):
    table = patients(200).dropna().assign(days=lambda table: table.age * 3)
    numbers = describe(table.assign(y=table.days), 5, objective="regression")["Numbers"].set_index("Column")
    assert numbers.loc["y", "Mean"] == pytest.approx(table.days.mean())
    numbers = describe(table, 5, objective="survival", time="days")["Numbers"].set_index(["Column", "Group"])
    assert numbers.loc[("days", "y = 1"), "SD"] == pytest.approx(table.days[table.y == 1].std())


def test_no_hidden_cell_can_be_shown_to_be_small_from_the_rest():
    """A linear programme finds the most that each could be, given every count and total that is shown."""
    random = np.random.default_rng(0)
    for _ in range(60):
        counts = random.choice([0, 1, 1, 2, 4, 5, 9, 40], (random.integers(2, 4), random.integers(2, 6)))
        if counts.sum(1).min() < 5:
            continue
        overall = hidden([counts.sum(0).tolist()], 5)
        by_class = hidden(counts.tolist(), 5, sorted(overall))
        groups, places = np.indices(counts.shape).reshape(2, -1)
        known = [groups == group for group in range(len(counts))]
        known += [places == place for place in range(counts.shape[1]) if place not in overall]
        known += [np.arange(counts.size) == cell for cell in range(counts.size) if places[cell] not in by_class]
        known = np.array(known, float)
        for cell in np.flatnonzero((counts > 0) & (counts < 5)):
            assert -linprog(-np.eye(counts.size)[cell], A_eq=known, b_eq=known @ counts.ravel()).fun >= 5 - 1e-6


def test_a_lone_small_count_takes_a_neighbour_with_it(describe):
    table = pd.DataFrame({"ward": ["a"] * 40 + ["b"] * 30 + ["c"] * 2, "y": [0, 1] * 36})
    wards = describe(table, 5)["Categories"].query("Column == 'ward'").to_numpy()[:, 1:].tolist()
    assert wards == [["a", 40, 55.6, 20, 55.6, 20, 55.6], ["b", *"******"], ["c", *"******"]]
    assert describe(table, 0)["Categories"]["All"].tolist() == [36, 36, 40, 30, 2]


def test_small_ranges_are_joined_so_that_no_outlier_can_be_placed(describe):
    table = pd.DataFrame({"age": [25] + [35] * 19 + [45] * 20 + [55] * 9 + [88], "y": [0, 1] * 25})
    assert describe(table, 5)["Histograms"][["Range", "All"]].to_numpy().tolist() == [
        ["20 to <40", 20],
        ["40 to <50", 20],
        ["50 to 90", 10],
    ]
    assert describe(table, 0)["Histograms"]["All"].tolist() == [1, 19, 20, 9, 1]


def test_a_range_that_holds_one_whole_number_is_named_by_it(describe):
    table = pd.DataFrame({"ratio": [0] * 20 + [1] * 20, "y": [0, 1] * 20})
    assert describe(table, 5)["Histograms"].Range.tolist() == ["0", "1"]
    assert describe(table.replace({"ratio": {0: 0.05}}), 5)["Histograms"].Range.tolist() == ["0 to <0.1", "0.9 to 1"]


def test_many_classes_head_their_counts_without_the_labels_name(describe):
    table = pd.DataFrame({"ward": "a", "y": ["improved", "stable", "worse", "dead"] * 10})
    classes = table.y.unique().tolist()
    columns = COLUMNS | {"y": {"values": classes}}
    assert describe(table, 5, columns=columns, objective="multiclass")["Categories"].columns[4::2].tolist() == classes


def test_a_small_class_is_hidden_and_nothing_is_shown_by_class(describe):
    shown = describe(pd.DataFrame({"age": [50.5] * 20, "y": [1] * 3 + [0] * 17}), 5)
    assert shown["Categories"].to_numpy().tolist() == [["y", "0", "*", "*"], ["y", "1", "*", "*"]]
    assert shown["Numbers"].Group.tolist() == ["All"]
    assert describe(pd.DataFrame({"age": [50] * 4, "y": 1}), 5)["Rows"].Rows.tolist() == ["*"]


def test_a_mean_over_few_rows_is_hidden_with_those_that_would_give_it_away(describe):
    table = pd.DataFrame({"cost": [1.5, 2.5] + [None] * 18 + [10.25, 12.5] * 10, "y": [1] * 20 + [0] * 20})
    assert describe(table, 5)["Numbers"].Mean.tolist() == [pytest.approx(table.cost.mean()), "*", "*"]


@pytest.mark.parametrize("column", [{}, {"min": 0, "max": 1}, {"min": 0, "max": 100}])
def test_the_mean_of_zeros_and_ones_does_not_count_a_few_ones(describe, column):
    for ones, mean in ((3, "*"), (20, 0.2)):
        table = pd.DataFrame({"flag": [1] * ones + [0] * (100 - ones), "y": [0, 1] * 50})
        assert describe(table, 5, columns={"flag": column})["Numbers"].Mean[0] == mean


def test_the_noise_shown_is_how_far_figures_stray(add_up, save):
    app = Tabular(label="y", columns={"age": COLUMNS["age"], "ward": COLUMNS["ward"]})
    table = patients(2000).dropna(subset="y")
    batch, ages = app.load(save(table)).examples.tensors, table.age.clip(20, 90)
    draws = [app.tabulate(add_up(app.description(True), *batch, 10.0, seed), 5) for seed in range(200)]
    for place, row, column, truth in [
        (0, 0, 1, len(table)),
        (1, 0, 1, ages.mean()),
        (1, 0, 3, ages.std()),
        (2, 2, 2, (table.ward == "a").sum()),
        (2, 2, 4, 100 * (table.ward == "a").mean()),
    ]:
        figures, noise = np.array([draw[place].rows[row][column : column + 2] for draw in draws]).T
        assert np.sqrt(np.mean((figures - truth) ** 2)) == pytest.approx(noise.mean(), rel=0.2)


def test_private_bounds_are_met_and_never_passed():
    app = Tabular(label="y", columns={"age": COLUMNS["age"], "ratio": COLUMNS["ratio"]})
    inputs = torch.tensor(list(itertools.product([20, 55, 90, np.nan], [0, 0.5, 1, np.nan])), dtype=torch.float32)
    for total in app.description(True).values():
        if isinstance(total, Total):
            assert float(total.of(inputs, torch.zeros(16).long()).norm(dim=1).max()) == pytest.approx(total.bound)
