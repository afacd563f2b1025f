import html
import json

import pytest
from safetensors.torch import load_file

from fedcore import Job
from fedcore.training.weights import build_model
from tests.support.commands import fedcore


@pytest.mark.parametrize("held_out", [0, 0.2])
def test_a_run_that_ends_without_scores_says_so(project, held_out):
    result = fedcore("simulate", "job.toml", "--out", "run", "--set", f"app.test_fraction={held_out}")
    assert (result.status, "has no scores" in result.out) == (0, not held_out)


def simulated(project, *settings):
    """The closing lines, the report and the summary."""
    result = fedcore("simulate", "job.toml", "--out", "run", *(f"--set={setting}" for setting in settings))
    assert result.status == 0, result.err
    report = html.unescape((project / "run/report.html").read_text(encoding="utf-8"))
    return " ".join(result.out.split()), report, json.loads((project / "run/summary.json").read_text())


@pytest.mark.parametrize(
    ("settings", "untrained", "sentence"),
    [
        (["rounds=2"], ["hidden.0"], 'No round changed the block "hidden.0". Raise blocks.memory'),
        (["rounds=3"], [], None),
        (
            ["rounds=3", "evaluation.keep=best", "evaluation.maximize=loss", "app.test_fraction=0.5"],
            ["hidden.0", "hidden.2"],
            'No round up to the kept one changed the blocks "hidden.0" and "hidden.2".',
        ),
    ],
)
def test_the_blocks_that_the_saved_model_has_untrained_are_named(project, settings, untrained, sentence):
    *texts, summary = simulated(project, "app.hidden=[4,4]", "blocks.most=1", *settings)
    first = build_model(Job.load(project / "run/job.toml").app, seed=0).state_dict()
    last = load_file(project / "run/model.safetensors")
    same = [name for name in ("hidden.0", "hidden.2", "output") if first[f"{name}.bias"].equal(last[f"{name}.bias"])]
    assert summary["untrained_blocks"] == same == untrained
    for text in texts:
        assert sentence in text if sentence else "No round" not in text


def test_check_the_closing_lines_and_the_report_give_one_account_of_the_protection(project):
    private = "privacy.noise=distributed", "app.columns.ill.values=[0,1]", "rounds=1"
    *texts, _ = simulated(project, *private)
    for text in (" ".join(each.split()) for each in [*texts, fedcore("check", "run/job.toml").out]):
        assert "Even a server that cheats can open only sums over 3 or more clients" in text
        assert "ε = 1, δ = 1e-05 for each record, every release included. Each client adds a share" in text


def test_epsilon_is_said_to_be_for_each_patient_where_their_rows_are_one_record(project):
    heading, *rows = (project / "patients.csv").read_text().splitlines()
    lines = [f"{heading},id", *(f"{row},p{number % 100}" for number, row in enumerate(rows))]
    (project / "patients.csv").write_text("\n".join(lines))
    *texts, summary = simulated(project, "app.patient=id", "privacy={}", "app.columns.ill.values=[0,1]", "rounds=1")
    assert summary["privacy"]["unit"] == "record"
    for text in [*texts, " ".join(fedcore("privacy", "run/job.toml").out.split())]:
        assert "each patient (all of a client's rows with one 'id')" in text
        assert "each record" not in text and "any one record" not in text
