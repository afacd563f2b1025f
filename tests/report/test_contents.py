import json

import matplotlib
import pytest

from fedcore import simulate
from fedcore.report import write_comparison, write_report
from fedcore.simulation.run import run
from fedcore.storage.journal import Progress
from fedcore.trusted.privacy.notation import rounded_up
from tests.report.study import FORMULA, IMAGE, MATHS, SCRIPT, Page, Study, copy, study_job, summary


def test_the_report_gives_the_runs_scores_intervals_baselines_and_exhibits(plain):
    page, figures = Page(plain), summary(plain)
    score, bounds = page.row(MATHS)[:2]
    expected = figures["metrics"][MATHS]
    assert float(score) == pytest.approx(expected, abs=5e-4)
    assert [float(end.replace("−", "-")) for end in bounds.split(" to ")] == pytest.approx(
        [expected - 0.25, expected + 0.25], abs=5e-4
    )
    assert float(page.row("All data pooled")[0]) == pytest.approx(figures["baselines"]["pooled"][MATHS], abs=5e-4)
    assert page.row("To the server")[0] == f"{figures['traffic']['bytes_up'] / 1000:.1f} kB"
    assert "Weights" in page.text and "Training rows" in page.text


def test_clients_that_dropped_out_are_named_with_how_often(plain):
    absent = [
        name for line in (plain / "metrics.jsonl").read_text().splitlines() for name in json.loads(line)["left_out"]
    ]
    listed = {row[0]: int(row[1]) for row in Page(plain).rows if row[-1] == "no answer in time"}
    assert absent and listed == {name: absent.count(name) for name in absent}


def test_users_names_stay_text(plain):
    page = Page(plain)
    assert all(name in page.text for name in (SCRIPT, MATHS, FORMULA, IMAGE))
    assert not {"script", "img"} & set(page.tags)


def test_characters_that_would_reorder_the_page_are_shown(plain, tmp_path):
    run = copy(plain, tmp_path / "run", name="a\u202eb\x00")
    assert r"a\u202eb\x00" in Page(write_report(run)).text


def test_the_report_does_not_say_where_the_files_were(plain):
    assert plain.parent.name not in (plain / "report.html").read_text(encoding="utf-8")


def test_a_run_without_dp_claims_none_and_says_that_it_was_simulated(plain):
    text = Page(plain).text
    assert "There is NO differential privacy" in text and "ε" not in text
    assert "This was a simulation" in text and "and the training loss" in text


def test_a_private_run_gives_its_budget_and_what_lies_outside_it(private):
    page = Page(private)
    assert "ε = 2, δ = 1e-05" in page.text and "at most 89% of the time" in page.text
    assert "as a whole. The baselines read the data directly" in page.text and "carries privacy noise" in page.text
    assert "ε covers this run only" in page.text
    assert [page.row(name)[1] for name in ("number of rows", "update")] == ["3%", "97%"]


@pytest.mark.parametrize(("noise", "warned"), [(0.08, True), (0.002, False)])
def test_noise_that_is_large_beside_the_score_is_pointed_out(private, tmp_path, noise, warned):
    run = copy(private, tmp_path / "run", metrics={"auroc": 0.9}, metrics_noise={"auroc": noise})
    assert ("may have moved AUROC by up to about 0.160" in Page(write_report(run)).text) == warned


@pytest.mark.parametrize(
    ("privacy", "claim"),
    [
        ({"noise": "distributed"}, "provided that the roster is genuine"),
        ({"noise": "central", "unit": "client"}, "NOT against the server"),
        ({"unit": "client"}, "for each client's whole data"),
    ],
)
def test_a_guarantee_that_rests_on_others_says_on_what(tmp_path, privacy, claim):
    simulate(study_job(tmp_path, rounds=1, privacy=privacy), out=tmp_path / "run")
    text = Page(tmp_path / "run").text
    assert claim in text and "whatever the server and the other clients do" not in text


@pytest.mark.parametrize(
    ("disclosure", "warned"), [({"record": "patient"}, True), ({"record": None}, False), ({}, False)]
)
def test_runs_that_group_rows_differently_are_not_taken_to_share_their_test_rows(plain, tmp_path, disclosure, warned):
    other = copy(plain, tmp_path / "run", disclosure=disclosure)
    assert ("need not be a gap" in Page(write_comparison([plain, other], tmp_path / "both.html")).text) == warned


def test_seeded_noise_is_not_called_private(tmp_path):
    simulate(study_job(tmp_path, rounds=1, privacy={}, simulation={"seeded_noise": True}), out=tmp_path / "run")
    text = Page(tmp_path / "run").text
    assert "This run is not private" in text and "every release included" not in text


def test_a_plain_mean_is_not_called_masked(tmp_path):
    simulate(study_job(tmp_path, rounds=1, aggregation={"method": "mean"}), out=tmp_path / "run")
    text = Page(tmp_path / "run").text
    assert "Uploads are NOT masked" in text and "Every upload is masked" not in text


def test_statistics_show_their_table_and_release_no_model(stats):
    page = Page(stats)
    assert page.row(SCRIPT) == ["180"]
    assert "sums over all the rows, which describe each column" in page.text and "weights" not in page.text


def test_an_evaluation_scores_every_row_and_trains_nothing(tmp_path):
    run(study_job(tmp_path, task="evaluate"), tmp_path / "run", False, False, Progress(), Study().model())
    text = Page(tmp_path / "run").text
    assert "Scores on 180 rows at 4 clients" in text and "Learning curves" not in text
    assert "change to the model's weights" not in text


def test_the_same_folder_gives_the_same_bytes_whatever_the_callers_matplotlib_settings(plain, tmp_path):
    with matplotlib.rc_context({"text.usetex": True, "axes.facecolor": "black"}):
        again = write_report(plain, tmp_path / "again.html")
        assert matplotlib.rcParams["text.usetex"]
    assert again.read_bytes() == (plain / "report.html").read_bytes()


@pytest.mark.parametrize("y", [[0, 0], [5, 5], [1e-300, 2e-300], [-1e308, 1e308], [float("nan"), 1]])
def test_a_flat_or_extreme_curve_is_drawn(plain, tmp_path, y):
    run = copy(plain, tmp_path / "run")
    curve = {"kind": "curve", "title": "Odd", "x_label": "x", "y_label": "y", "x": [3, 3], "y": y}
    (run / "exhibits.json").write_text(json.dumps({"format": 1, "exhibits": [curve, curve | {"diagonal": True}]}))
    assert "Odd" in Page(write_report(run)).text


def test_a_column_that_the_app_rounded_gains_no_decimals(stats, tmp_path):
    run = copy(stats, tmp_path / "run")
    rows = [["a", 1200, 43.5, 0.00523], ["b", "*", 4.0, -1 / 3]]
    table = {"kind": "table", "title": "", "columns": ["Name", "Rows", "%", "Weight"], "rows": rows}
    (run / "exhibits.json").write_text(json.dumps({"format": 1, "exhibits": [table]}))
    page = Page(write_report(run))
    assert (page.row("a"), page.row("b")) == (["1,200", "43.5", "0.0052"], ["*", "4.0", "−0.333"])


@pytest.mark.parametrize(("spent", "shown"), [(0.9999999, "1"), (1.0, "1"), (1.001, "1.01"), (0.12341, "0.124")])
def test_epsilon_is_rounded_up(spent, shown):
    assert rounded_up(spent) == shown


def test_an_epsilon_too_small_to_round_is_shown_as_it_is():
    assert float(rounded_up(5e-324)) == 5e-324
