import subprocess
import sys

import pytest

from fedcore import simulate
from fedcore.api import RunError
from fedcore.report import pages
from fedcore.simulation.run import run
from fedcore.storage.journal import Progress
from tests.report.study import MATHS, Page, copy, study_job, summary
from tests.support.commands import fedcore, files_under


def test_a_failed_run_has_a_report_that_says_why(tmp_path):
    with pytest.raises(RunError) as failure:
        simulate(study_job(tmp_path, simulation={"dropout": 1.0}, cohort={"retries": 0}), out=tmp_path / "run")
    text = Page(tmp_path / "run").text
    assert "The run failed" in text and " ".join(str(failure.value).split()) in text


def test_an_interrupted_run_has_a_report_and_resuming_replaces_it(tmp_path):
    out, seen = tmp_path / "run", []

    class Stop(Progress):
        def rounds(self, done, total, line):
            if done == 2:
                raise KeyboardInterrupt

    class Watch(Progress):
        def rounds(self, done, total, line):
            seen.append((out / "report.html").exists())

    with pytest.raises(KeyboardInterrupt):
        run(study_job(tmp_path), out, False, False, Stop())
    assert "stopped before its end. It had done 2 rounds" in Page(out).text
    run(study_job(tmp_path), out, False, True, Watch())
    assert seen and not any(seen)
    assert "in 3 rounds" in Page(out).text and "stopped" not in Page(out).text


def test_a_report_that_cannot_be_written_does_not_fail_the_run(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(pages, "run_page", lambda run: 1 / 0)
    assert simulate(study_job(tmp_path, rounds=1), out=tmp_path / "run").summary["status"] == "completed"
    assert (tmp_path / "run/model.safetensors").exists() and "The report was not written" in caplog.text


def test_matplotlib_and_jinja_load_only_for_a_report(tmp_path):
    code = (
        "import sys, fedcore.simulation.run; print(sorted({'matplotlib', 'fedcore.report.pages'} & set(sys.modules)))"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (0, "[]\n"), done.stderr


def test_the_command_writes_the_report_again_without_running_the_jobs_plugin(plain, tmp_path):
    folder = copy(plain, tmp_path / "run")
    (folder / "report.html").unlink()
    (tmp_path / "app.py").write_text("raise SystemExit(9)")
    (folder / "job.toml").write_text(f"[app]\nname = '{tmp_path / 'app.py'}:App'\n")
    result = fedcore("report", folder)
    assert (result.status, result.out, result.err) == (0, f"{folder / 'report.html'}\n", "")
    assert "app.py:App" in Page(folder).text


def test_a_clients_copy_has_a_report_that_says_whose_word_it_is(private, tmp_path):
    folder = copy(private, tmp_path / "run", simulated=False, baselines=None)
    for name in ("checkpoint", "metrics.jsonl", "exhibits.json", "report.html"):
        (folder / name).unlink()
    result = fedcore("report", folder)
    assert (result.status, result.err) == (0, "")
    assert "the server's word" in Page(folder).text and "What left each client" in Page(folder).text


def test_a_summary_that_claims_a_protection_which_the_job_lacks_is_refused(plain, private, tmp_path):
    result = fedcore("report", copy(plain, tmp_path / "run", privacy=summary(private)["privacy"]))
    assert result.status == 2 and "disagree on how the run was protected" in result.err


@pytest.mark.parametrize(
    ("name", "text", "problem"),
    [
        ("job.toml", None, "is missing"),
        ("job.toml", "rounds = ", "is damaged"),
        ("job.toml", "format = 2", "has format 2, from a later fedcore"),
        ("metrics.jsonl", None, "is missing"),
        ("metrics.jsonl", '{"format": 1, "round": "x"}\n', "is damaged (round is missing or malformed) at line 1"),
        ("exhibits.json", None, "is missing"),
        ("exhibits.json", '{"format": 1, "exhibits": [{"kind": "curve"}]}', "is damaged"),
        ("exhibits.json", '{"format": 2}', "has format 2, from a later fedcore"),
    ],
)
def test_the_report_goes_on_without_a_file_and_says_so(stats, tmp_path, name, text, problem):
    path = copy(stats, tmp_path / "run") / name
    path.unlink() if text is None else path.write_text(text)
    result = fedcore("report", path.parent)
    assert result.status == 0 and f"{name} {problem}" in result.err and f"{name} {problem}" in Page(path.parent).text


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (None, "not a run folder"),
        ("{", "is damaged"),
        ("[]", "is damaged"),
        ('{"format": 1, "status": "completed"}', "name is missing"),
        ('{"format": 2}', "Upgrade fedcore"),
    ],
)
def test_without_a_usable_summary_the_command_refuses_and_changes_nothing(stats, tmp_path, text, problem):
    path = copy(stats, tmp_path / "run") / "summary.json"
    path.unlink() if text is None else path.write_text(text)
    before = files_under(tmp_path)
    result = fedcore("report", path.parent)
    assert (result.status, files_under(tmp_path)) == (2, before) and problem in result.err


def test_a_comparison_shows_scores_budgets_and_only_the_options_that_differ(plain, private, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert fedcore("report", plain, private).out == "comparison.html\n"
    page = Page(tmp_path / "comparison.html")
    assert (page.row("rounds"), page.row("privacy.epsilon")) == (["5", "3"], ["not set", "2"])
    assert "train.lr" not in page.text and not {"script", "img"} & set(page.tags)
    assert float(page.row(MATHS)[0]) == pytest.approx(summary(plain)["metrics"][MATHS], abs=5e-4)
    assert [row[:3] for row in page.rows if row[1] == "On"] == [["A: plain", "On", "None"], ["B: private", "On", "2"]]


def test_a_comparison_warns_when_the_test_rows_may_differ(plain, stats, tmp_path):
    for other, warned in ((plain, False), (stats, True)):
        assert fedcore("report", plain, other, "--out", tmp_path / "both.html").status == 0
        assert ("scored on different rows" in Page(tmp_path / "both.html").text) == warned


@pytest.mark.parametrize("out", ["notes.txt", ".", "nowhere/report.html"])
def test_out_replaces_nothing_but_a_report(plain, tmp_path, out):
    (tmp_path / "notes.txt").write_text("mine")
    before = files_under(tmp_path)
    assert (fedcore("report", plain, plain, "--out", tmp_path / out).status, files_under(tmp_path)) == (2, before)
