import itertools
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.optimize import linprog

from fedcore import Job, simulate
from fedcore.api import Histogram, Total
from fedcore_clients.scores.suppression import hidden
from fedcore_clients.tabular import Tabular
from tests.support.table_one import MEAN, MEDIAN, MISSING, by_row, figures, to_its_digits

COLUMNS = {
    "age": {"min": 20, "max": 90},
    "ratio": {"min": 0, "max": 1},
    "cost": {},
    "ward": {"values": list("abc")},
    "sex": {"values": list("FM")},
}
QUARTERS = [0.5, 0.25, 0.75]


@pytest.fixture
def describe(add_up, save):
    def describe(table, min_cell, noise=0.0, columns=COLUMNS, **options):
        app = Tabular(label="y", columns={name: columns[name] for name in table if name in columns}, **options)
        totals = add_up(app.description(noise > 0), *app.load(save(table)).examples.tensors, noise)
        first, *rest = app.tabulate(totals, min_cell)
        histograms = pd.DataFrame(rest[0].rows, columns=rest[0].columns, dtype=object) if rest else None
        return SimpleNamespace(cells=by_row(first.rows), headings=first.columns[2:], histograms=histograms)

    return describe


def patients(rows):
    random = np.random.default_rng(0)
    table = {
        "age": random.integers(10, 100, rows),
        "ratio": random.integers(0, 11, rows) / 10,
        "cost": random.lognormal(4, 0.5, rows).round(2),
        "ward": random.choice(list("abc"), rows),
        "sex": random.choice(list("FM"), rows),
        "y": random.integers(0, 2, rows),
    }
    return pd.DataFrame(table).mask(random.random((rows, 6)) < 0.1)


def difference(name, groups):
    """The formulas of R's tableone, with the matrix inverted."""

    def of_pair(one, other):
        if one.dtype.kind == "f" and name != "y":
            return abs(one.mean() - other.mean()) / np.sqrt((one.var() + other.var()) / 2)
        a, b = (each.value_counts(normalize=True).sort_index().to_numpy()[1:] for each in (one, other))
        covariance = (np.diag(a) - np.outer(a, a) + np.diag(b) - np.outer(b, b)) / 2
        return np.sqrt((a - b) @ np.linalg.solve(covariance, a - b))

    return np.mean([of_pair(one[name], other[name]) for one, other in itertools.combinations(groups, 2)])


@pytest.mark.parametrize("by", [None, "sex", "ward"])
def test_every_figure_equals_pandas(describe, by):
    table = patients(3000)
    table["ward"] = table.ward.mask((table.sex == "F") & (table.ward == "a") & (table.ratio > 0.2), "b")
    shown, key = describe(table, 5, by=by), by or "y"
    table = table.dropna(subset="y").assign(age=lambda table: table.age.clip(20, 90))
    assert shown.cells.get(("Rows", f"left out: no {key}"), [0])[0] == table[key].isna().sum()
    table = table.dropna(subset=key)
    groups = [table, *(rows for _, rows in table.groupby(key))]
    assert shown.cells["Rows", "n"][:-1] == list(map(len, groups))
    for name in table.columns.drop(key):
        rows = {level: cells for (column, level), cells in shown.cells.items() if column == name}
        assert to_its_digits(next(iter(rows.values()))[-1]) == [difference(name, groups[1:])]
        for place, cells in enumerate(group[name] for group in groups):
            counts = {MISSING: cells.isna().sum()} if name != "y" else {}
            if MEAN in rows:
                assert to_its_digits(rows[MEAN][place]) == [cells.mean(), cells.std()]
                assert to_its_digits(rows[MEDIAN][place], name != "age") == cells.quantile(QUARTERS).tolist()
            else:
                counts |= cells.replace({0: "0", 1: "1"}).value_counts().to_dict()
            assert rows.keys() - {MEAN, MEDIAN} == counts.keys()
            for level, count in counts.items():
                assert to_its_digits(rows[level][place]) == [count, 100 * count / len(cells)]
    for heading, rows in zip(shown.headings, groups, strict=False):
        ages, ratios, costs = (shown.histograms.query(f"Column == '{name}'") for name in ("age", "ratio", "cost"))
        assert ages[heading].tolist() == np.histogram(rows.age.dropna(), range(20, 91, 10))[0].tolist()
        assert ratios[heading].tolist() == np.histogram((10 * rows.ratio.dropna()).round(), range(11))[0].tolist()
        edges = [-np.inf, *(float(name.split()[0]) for name in costs.Range[1:]), np.inf]
        assert 5 < len(edges) <= 12 and costs[heading].tolist() == np.histogram(rows.cost.dropna(), edges)[0].tolist()


@pytest.mark.parametrize(
    ("column", "centre", "spread", "whole", "error"),
    [
        ({"min": 0, "max": 5000}, 2500, 900, True, 0),
        ({"min": -1e6, "max": 1e6}, 0, 300, True, 0),
        ({}, 2000, 10, True, 0),
        ({"min": 0}, 300, 50, True, 0),
        ({"min": 6.5, "max": 8}, 7.4, 0.1, False, 0.001),
        ({"min": 0, "max": 5000}, 0.03, 0.005, False, 0.001),
        ({"min": 0, "max": 1e6}, 4e5, 1e5, True, 1000),
        ({}, -2.5, 1, False, 0.01),
        ({}, 3e-5, 1e-5, False, 1e-6),
        ({}, 5e8, 1e8, False, 1e7),
    ],
)
def test_quartiles_are_numpys_to_the_digits_shown(describe, column, centre, spread, whole, error):
    values = np.random.default_rng(0).normal(centre, spread, 102)
    values = values.round() if whole else values
    [cell, *_] = describe(pd.DataFrame({"x": values, "y": 0}), 5, columns={"x": column}).cells["x", MEDIAN]
    assert figures(cell) == pytest.approx(np.quantile(values, QUARTERS), abs=error)
    assert "≈" in cell if error > 1 else to_its_digits(cell, 1) == np.quantile(values, QUARTERS).tolist()


def test_a_quartile_beyond_the_range_says_so_and_a_constant_has_no_deviation(describe):
    table = pd.DataFrame({"age": [5] * 10 + [50] * 10 + [120] * 10, "ratio": 0.3, "y": 0})
    shown = describe(table, 5, clamp=False).cells
    assert shown["age", MEDIAN][0] == "50 (<20 to >90)" and figures(shown["ratio", MEAN][0]) == [0.3, 0]


def test_very_many_columns_and_groups_get_coarser_grids_and_more_groups_are_refused():
    columns = {f"x{place}": {} for place in range(30)} | {"site": {"values": list(range(40))}}
    assert Tabular(label="y", columns=columns, by="site").description(False)["quartiles"].size < 5_000_000
    with pytest.raises(ValueError, match="over 40 values"):
        Tabular(label="y", columns={"site": {"values": list(range(41))}}, by="site")


def test_a_regression_label_and_a_survival_time_are_described(describe):
    table = patients(400).dropna().assign(days=lambda table: table.age * 3)
    [cell] = describe(table.assign(y=table.days), 5, objective="regression").cells["y", MEAN]
    assert to_its_digits(cell)[0] == table.days.mean()
    cell = describe(table.assign(y=table.days), 5, objective="regression", by="sex").cells["y", MEDIAN][1]
    assert figures(cell)[0] == table.days[table.sex == "F"].median()
    cell = describe(table, 5, objective="survival", time="days").cells["days", MEAN][2]
    assert to_its_digits(cell)[1] == table.days[table.y == 1].std()


def test_groups_with_nothing_in_common_have_no_difference_and_an_empty_one_is_passed_over(describe):
    table = pd.DataFrame({"ward": list("ab") * 20, "sex": list("FM") * 20, "y": [0, 0, 1, 1] * 10})
    shown = describe(table, 5, by="ward").cells
    assert shown["sex", "F"] == ["20 (50.0%)", "20 (100.0%)", "0 (0.0%)", "0", None] and shown["y", "0"][-1] == "0.000"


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


def test_a_lone_small_count_takes_a_neighbour_and_the_difference_with_it(describe):
    table = pd.DataFrame({"ward": ["a"] * 40 + ["b"] * 30 + ["c"] * 2, "y": [0, 1] * 36})
    wards = [describe(table, 5).cells["ward", each] for each in "abc"]
    assert wards == [["40 (55.6%)", "20 (55.6%)", "20 (55.6%)", "*"], [*"***", None], [*"***", None]]
    assert describe(table, 0).cells["ward", "c"][0] == "2 (2.8%)"


def test_small_ranges_are_joined_so_that_no_outlier_can_be_placed(describe):
    table = pd.DataFrame({"age": [25] + [35] * 19 + [45] * 20 + [55] * 9 + [88], "y": [0, 1] * 25})
    ranges = describe(table, 5).histograms[["Range", "All"]].to_numpy().tolist()
    assert ranges == [["20 to <40", 20], ["40 to <50", 20], ["50 to 90", 10]]
    assert describe(table, 0).histograms["All"].tolist() == [1, 19, 20, 9, 1]


def test_a_range_that_holds_one_whole_number_is_named_by_it(describe):
    table = pd.DataFrame({"ratio": [0] * 20 + [1] * 20, "y": [0, 1] * 20})
    assert describe(table, 5).histograms.Range.tolist() == ["0", "1"]
    assert describe(table.replace({"ratio": {0: 0.05}}), 5).histograms.Range.tolist() == ["0 to <0.1", "0.9 to 1"]


def test_no_range_is_small_in_a_group(describe):
    table = pd.DataFrame({"age": [25] * 12 + [35] * 20 + [45] * 20, "y": [0] * 10 + [1] * 2 + [0, 1] * 20})
    assert describe(table, 5).histograms[["Range", "y = 1"]].to_numpy().tolist() == [
        ["20 to <40", 12],
        ["40 to 90", 10],
    ]


def test_many_classes_head_their_columns_without_the_labels_name(describe):
    table = pd.DataFrame({"ward": "a", "y": ["much improved", "improved", "stable", "worse", "dead"] * 10})
    classes = table.y.unique().tolist()
    columns = COLUMNS | {"y": {"values": classes}}
    assert describe(table, 5, columns=columns, objective="multiclass").headings[1:-1] == classes


def test_a_small_group_is_hidden_and_nothing_is_shown_by_group(describe):
    table = pd.DataFrame({"age": [50.5] * 20, "sex": ["F"] * 18 + ["M"] * 2, "y": [1] * 3 + [0] * 17})
    for by in (None, "sex"):
        shown = describe(table, 5, by=by)
        assert shown.headings == ["All"] and shown.cells["y", "0"] == shown.cells["sex", "F"] == ["*"]
    assert describe(table[:4], 5).cells == {("Rows", "n"): ["*"]}


@pytest.mark.parametrize("few", [1, 4])
def test_a_few_rows_with_no_group_look_like_the_largest_groups(describe, few):
    table = pd.DataFrame({"sex": ["M"] * 40 + ["F"] * 30, "age": range(20, 90), "cost": 0.0, "y": [0, 1] * 35})
    table.loc[0, "cost"] = 7.5
    named, unnamed = (describe(each, 5, by="sex") for each in (table, table.assign(sex=table.sex[few:])))
    assert unnamed.cells == named.cells and unnamed.cells["cost", MEAN] == [*"****"]
    assert unnamed.headings[2] == "sex = M or missing"


def test_rows_that_are_left_out_do_not_cover_for_a_few_who_stay(describe):
    table = pd.DataFrame({"sex": [None] * 10 + ["F", "M"] * 20, "cost": [*np.arange(11) + 0.5, *[0] * 39], "y": 0})
    assert describe(table, 5, by="sex").cells["cost", MEAN] == [*"****"]


def test_figures_over_few_rows_are_hidden_with_those_that_would_give_them_away(describe):
    table = pd.DataFrame({"cost": [1.5, 2.5] + [None] * 18 + [10.25, 12.5] * 10, "y": [1] * 20 + [0] * 20})
    shown = describe(table, 5).cells
    assert to_its_digits(shown["cost", MEAN][0])[0] == table.cost.mean() and shown["cost", MEAN][1:] == [*"***"]
    assert shown["cost", MEDIAN][1:3] == shown["cost", MISSING][1:3] == [*"**"]


@pytest.mark.parametrize(("rows", "cell"), [(9, "*"), (10, "24.5 (*)"), (19, "29 (*)"), (20, "29.5 (24.75 to 34.25)")])
def test_each_half_or_quarter_holds_enough_patients(describe, rows, cell):
    assert describe(pd.DataFrame({"age": range(20, 20 + rows), "y": 0}), 5).cells["age", MEDIAN][0] == cell


def test_one_patients_many_visits_make_no_quartile(save):
    for patients_at_top, cell in ((1, "50 (*)"), (5, "50 (35 to 88)")):
        table = pd.DataFrame({"id": [*range(40), *(100 + np.arange(21) % patients_at_top)], "y": 0})
        path = save(table.assign(age=[*range(20, 60), *[88] * 21]))
        app = Tabular(label="y", patient="id", columns={"age": COLUMNS["age"]})
        run = simulate(Job(task="stats", app=app, simulation={"data": path, "clients": 3, "masks": False}))
        assert by_row(run.exhibits[0]["rows"])["age", MEDIAN][0] == cell


def test_nothing_tells_how_many_of_a_few_values_are_missing(describe):
    """Interpolation would show the count's remainder by four, and a histogram its sum."""
    ages = np.tile([30, 50, 70, 90], 30).astype(float)
    for few in range(1, 5):
        table = pd.DataFrame({"age": np.where(np.arange(120) < few, np.nan, ages), "y": np.arange(120) // 60})
        shown = describe(table, 5)
        assert shown.histograms is None and shown.cells["age", MISSING][:3] == [*"***"]
        assert (
            figures(shown.cells["age", MEDIAN][0]) == np.quantile(ages[few:], QUARTERS, method="inverted_cdf").tolist()
        )
        assert len(shown.cells["age", MEAN][-1]) == len("0.00")


def test_a_score_with_a_rare_value_has_no_histogram_to_set_against_its_quartiles(describe):
    table = pd.DataFrame({"score": [0] * 18 + [1] * 2 + [2] * 20, "y": 0})
    shown = describe(table, 5, columns={"score": {"min": 0, "max": 5}})
    assert (shown.cells["score", MEAN][0], shown.cells["score", MEDIAN][0]) == ("*", "1.5 (0 to 2)")
    assert shown.histograms is None


@pytest.mark.parametrize("column", [{}, {"min": 0, "max": 1}, {"min": 0, "max": 100}])
def test_the_mean_of_zeros_and_ones_does_not_count_a_few_ones_or_missing_cells(describe, column):
    for ones, missing, mean in ((3, 0, "*"), (20, 0, "0.200 (0.402)"), (20, 2, "*")):
        table = pd.DataFrame({"flag": [1] * ones + [None] * missing + [0] * (100 - ones - missing), "y": [0, 1] * 50})
        assert describe(table, 5, columns={"flag": column}).cells["flag", MEAN][0] == mean


@pytest.mark.parametrize("by", [None, "sex"])
def test_the_noise_shown_is_how_far_figures_stray(add_up, save, by):
    app = Tabular(label="y", by=by, columns={name: COLUMNS[name] for name in ("age", "ward", "sex")})
    table = patients(4000).dropna(subset="y").assign(age=lambda table: table.age.clip(20, 90) - 9 * (table.sex == "F"))
    table["age"] = table.age.clip(20, 90)
    exact = add_up(app.description(True), *app.load(save(table)).examples.tensors)
    generator, draws = torch.Generator().manual_seed(0), []
    for _ in range(150):
        sums = {name: each + 8 * torch.randn(len(each), generator=generator) for name, each in exact.sums.items()}
        draws.append(by_row(app.tabulate(replace(exact, sums=sums, noise=dict.fromkeys(sums, 8.0)), 5)[0].rows))

    def read(row, place):
        return np.array([figures(draw[row][place]) for draw in draws]).T

    def stray(found, truth):
        return np.sqrt(np.mean((found - truth) ** 2))

    groups = [table.dropna(subset=by), *(rows for _, rows in table.groupby(by))] if by else [table]
    for place, rows in enumerate(groups):
        age, ward, noise = (
            read(("age", MEAN), place),
            read(("ward", "a"), place),
            read(("Noise", "in other counts"), place),
        )
        for found, shown, truth in [
            (read(("Rows", "n"), place), read(("Noise", "in n"), place), len(rows)),
            (age[0], age[1], rows.age.mean()),
            (age[2], age[3], rows.age.std()),
            (ward[0], noise[0], (rows.ward == "a").sum()),
        ]:
            assert stray(found, truth) == pytest.approx(shown.mean(), rel=0.25)
        median, shown, *quartiles = read(("age", MEDIAN), place)
        assert max(map(stray, [median, *quartiles], rows.age.quantile(QUARTERS))) < shown.mean() < 5
    for row in [("age", MEAN), ("ward", "a")] * bool(by):
        found, shown = read(row, -1)
        assert shown.mean() / 3 < stray(found, difference(row[0], groups[1:])) < 1.25 * shown.mean()


def test_what_is_lost_in_the_noise_or_in_one_bin_is_not_printed(describe):
    table = patients(3000).assign(sex=["M"] * 20 + ["F"] * 2980, ward="a", ratio=lambda table: table.ratio / 100)
    shown = describe(table.drop(columns="cost"), 5, noise=10.0, by="sex").cells
    assert [cells[2] for (name, _), cells in shown.items() if name != "Noise"][2:] == ["*"] * (len(shown) - 4)
    assert shown["age", MEAN][1] != "*" == shown["age", MEAN][-1] == shown["ward", "b"][1] == shown["ratio", MEDIAN][1]
    assert ("ward", MISSING) not in shown
    assert describe(table[:50].drop(columns="cost"), 5, noise=10.0).cells == {("Rows", "n"): ["*"]}


@pytest.mark.parametrize("by", [None, "sex"])
def test_private_bounds_are_met_and_never_passed(by):
    app = Tabular(label="y", by=by, columns={name: COLUMNS[name] for name in ("age", "ratio", "sex")})
    cells = itertools.product([20, 55, 90, np.nan], [0, 0.5, 1, np.nan], [0, 1, np.nan])
    batch = torch.tensor(list(cells), dtype=torch.float32), torch.zeros(48).long()
    for total in app.description(True).values():
        if isinstance(total, Total):
            assert float(total.of(*batch).norm(dim=1).max()) == pytest.approx(total.bound)
        elif isinstance(total, Histogram):
            assert all(len(set(row)) == total.picks for row in total.of(*batch).reshape(48, -1).tolist())
