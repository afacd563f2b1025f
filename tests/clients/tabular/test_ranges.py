"""A drafted range alters no real value without DP, and bounds every sum under DP."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from fedcore import Job, simulate
from fedcore_clients.schemas.table import TableSchema
from fedcore_clients.tabular import Tabular
from tests.clients.tabular.test_convergence import WHOLE_STEPS, terms
from tests.support.commands import fedcore
from tests.support.table_one import MEAN, MEDIAN, by_row, to_its_digits

RANGES = {"dose": {"min": 0, "max": 40}, "stay": {"min": 0, "max": 90}}
OBJECTIVES = {
    "regression": {"label": "stay", "objective": "regression"},
    "survival": {"label": "died", "objective": "survival", "time": "stay"},
}


def stays(rows=300):
    """Two stays and two doses are far above the rest."""
    random = np.random.default_rng(0)
    dose = random.gamma(4, 3, rows).round(1)
    stay = (dose / 2 + random.gamma(2, 8, rows)).round(1)
    stay[:2], dose[2:4] = (190, 230), (65, 72)
    return pd.DataFrame({"dose": dose, "stay": stay, "died": np.arange(rows) % 4 < 3}).astype({"died": int})


def app_for(objective, **options):
    return Tabular(**{"columns": RANGES, "clamp": False, **OBJECTIVES[objective], **options})


def run(app, path, **options):
    return simulate(Job(app=app, simulation={"data": path, "clients": 3, "masks": False}, **options))


def table_one(app, path, add_up, min_cell=5):
    tables = app.tabulate(add_up(app.description(False), *app.load(path).examples.tensors), min_cell)
    return {each.title.split(",")[0]: each.rows for each in tables}


def test_a_drafted_regression_has_the_coefficients_and_errors_of_least_squares(save, tmp_path):
    path = save(table := stays()[["dose", "stay"]])
    assert fedcore("new", tmp_path / "study", "--from", path, "--label", "stay").status == 0
    app = Job.load(tmp_path / "study" / "job.toml", {"app.test_fraction": 0}).app
    assert all((table[name] > column.max).sum() == 2 for name, column in app.columns.items())
    options = WHOLE_STEPS | {"rounds": 80, "simulation": {"data": path, "clients": 3, "masks": False}}
    shown = terms(simulate(Job(app=app, **options), out=tmp_path / "run").exhibits)
    fit = np.polyfit(table.dose, table.stay, 1)
    found = [shown[None, *term]["Coefficient"] for term in (("dose", "per unit"), ("", "intercept"))]
    assert found == pytest.approx(fit, rel=2e-3)
    errors = np.polyval(fit, table.dose) - table.stay
    assert f"{np.sqrt(np.mean(errors**2)):.3f}"[:4] in fedcore("evaluate", tmp_path / "run", "--data", path).out
    predictions = fedcore("predict", tmp_path / "run", path).out.split()[1:]
    assert list(map(float, predictions)) == pytest.approx(np.polyval(fit, table.dose), rel=2e-3)


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_the_model_and_its_scores_are_those_of_a_job_with_no_ranges(save, objective):
    path = save(stays())
    ranged, free = (
        run(app_for(objective, columns=columns), path, rounds=2) for columns in (RANGES, {"dose": {}, "stay": {}})
    )
    assert ranged.metrics == pytest.approx(free.metrics, rel=1e-5)
    torch.testing.assert_close(ranged.model.state_dict(), free.model.state_dict())


def test_table_one_is_that_of_pandas_and_no_range_claims_an_end(save, add_up):
    shown = table_one(app_for("survival"), save(table := stays()), add_up)
    for place, rows in enumerate([table, table[table.died == 0], table[table.died == 1]]):
        for name in ("dose", "stay"):
            assert to_its_digits(by_row(shown["Table 1"])[name, MEAN][place]) == [rows[name].mean(), rows[name].std()]
    *_, (_, last, count, *_) = (row for row in shown["Histograms"] if row[0] == "stay")
    assert last.endswith("and over") and count == (table.stay >= float(last.split()[0])).sum()


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_codes_and_wrong_units_are_still_moved_and_all_are_counted(save, objective):
    cells = {"dose": [-999, 99, 999, 4000, -2, 50], "stay": [99, 999, 5000, 116, 10, 20], "died": 1}
    data = app_for(objective).load(save(pd.DataFrame(cells)))
    inputs, targets = data.examples.tensors
    assert inputs[:, 0].tolist() == [0, 40, 40, 40, -2, 50]
    assert targets.reshape(6, -1)[:, -1].tolist() == [99, 90, 90, 116, 10, 20]
    assert objective == "regression" or targets[:, 0].tolist() == [1, 0, 0, 1, 1, 1]
    [kept], [clamped] = ([note for note in data.notes if deed in note] for deed in (": kept", ": clamped"))
    assert '2 values above 90 in "stay" (first: "99" on line 2)' in kept and '1 value below 0 in "dose"' in kept
    assert '(first: "-999" on line 2)' in clamped and '3 values above 40 in "dose"' in clamped


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_under_dp_a_simulated_and_a_deployed_client_both_read_the_clamped_table(save, objective):
    path, app, clamping = save(stays()), app_for(objective), app_for(objective, clamp=True)
    kept, clamped = (each.load(path).examples.tensors for each in (app, clamping))
    assert clamped[0].max() == 40 and clamped[1].max() == 90
    torch.testing.assert_close(Job(app=app, privacy={}).app.load(path).examples.tensors, clamped)
    schema = TableSchema(patient=False, columns={name: {"kind": "number"} for name in ("dose", "stay", "died")})
    for private, expected in ((True, clamped), (False, kept)):
        torch.testing.assert_close(app.bind(schema, private).load(path).examples.tensors, expected)


def test_neither_table_one_nor_the_model_shows_how_far_out_one_patient_lies(save, add_up):
    app, scales = app_for("regression"), []
    for furthest in (850, 890):
        table = stays().iloc[4:104].copy()
        table.loc[4, "stay"] = furthest
        path = save(table)
        shown = by_row(table_one(app, path, add_up)["Table 1"])
        assert [shown[name, MEAN] == ["*"] for name in ("stay", "dose")] == [True, False]
        assert to_its_digits(shown["stay", MEDIAN][0], 1)[0] == table.stay.median()
        buffers = app.prepare(replace(add_up(app.statistics(False), *app.load(path).examples.tensors), min_cell=5))
        scales.append([float(buffers[name]) for name in ("head.mean", "head.scale")])
    assert scales[0] == scales[1]
    [cell] = by_row(table_one(app, path, add_up, min_cell=0)["Table 1"])["stay", MEAN]
    assert to_its_digits(cell)[1] == table.stay.std()


@pytest.mark.parametrize("hidden", [(), (32,)])
def test_one_far_outlier_does_not_throw_sgd_off(save, hidden):
    table = stays(600)
    table.loc[0, ["dose", "stay"]] = 400, 950
    model = run(app_for("regression", hidden=hidden, test_fraction=0), save(table), rounds=10).model
    errors = model(torch.tensor(table[["dose"]].to_numpy("float32")))[:, 0].detach().numpy() - table.stay
    best = np.polyval(np.polyfit(table.dose, table.stay, 1), table.dose) - table.stay
    assert errors.abs().median() < 1.5 * best.abs().median()
