import json
import re

import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from fedcore import Job, simulate
from fedcore.trusted import examples
from tests.support.commands import fedcore, files_under
from tests.support.deployment import Federation
from tests.support.table_one import MEAN, MEDIAN, by_row, figures, to_its_digits

PRIVATE = ["--set", "privacy.epsilon=5", "--set", "simulation.seeded_noise=true"]


@pytest.fixture
def trained(project):
    """With a run, and other hospitals' patients on whom its model is sometimes wrong."""
    simulate(Job.load("job.toml", {"aggregation.method": "mean"}), out="run")
    table = pd.read_csv("patients.csv")
    table.assign(ill=table.ill ^ (table.index % 7 == 0)).to_csv("others.csv", index=False)
    (project / "others.toml").write_text('[simulation]\ndata = "others.csv"\nsplit_by = "site"\n')
    return project


def tables(folder):
    exhibits = json.loads((folder / "exhibits.json").read_text())["exhibits"]
    return {exhibit["title"].split(",")[0]: exhibit["rows"] for exhibit in exhibits if exhibit["kind"] == "table"}


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def fits_a_terminal(out):
    return all(len(line) <= 80 and "…" not in line for line in out.splitlines() if line.startswith(" "))


def true_auroc(project):
    scores = [float(line) for line in fedcore("predict", "run", "others.csv").out.split()[1:]]
    return roc_auc_score(pd.read_csv(project / "others.csv").ill, scores)


def test_stats_match_pandas_on_the_pooled_table(project):
    result, table = fedcore("stats", "job.toml", "--out", "described"), pd.read_csv("patients.csv")
    assert result.status == 0 and fits_a_terminal(result.out)
    shown = by_row(tables(project / "described")["Table 1"])
    assert shown["Rows", "n"][0] == 200 and figures(shown["sex", "F"][0])[0] == (table.sex == "F").sum()
    assert to_its_digits(cell := shown["age", MEAN][2]) == table.age[table.ill == 1].agg(["mean", "std"]).tolist()
    assert (
        all(word in result.out for word in cell.split()) and not (project / "described" / "model.safetensors").exists()
    )


def test_stats_by_another_column_come_first_and_as_csv(project):
    result, table = fedcore("stats", "job.toml", "--by", "SEX", "--out", "described"), pd.read_csv("patients.csv")
    assert result.out.index("Table 1, by sex") < result.out.index("Histograms") and fits_a_terminal(result.out)
    written = pd.read_csv("described/table1.csv", index_col=["Characteristic", "Level"])
    assert list(written) == ["All", "sex = F", "sex = M", "SMD"]
    cell = written["sex = M"]["age", MEDIAN]
    assert figures(cell) == table.age[table.sex == "M"].quantile([0.5, 0.25, 0.75]).tolist()
    assert cell in (project / "described" / "report.html").read_text("utf-8")


def test_stats_write_nothing_unasked_and_keep_to_min_cell(project):
    before, result = files_under(project), fedcore("stats", "job.toml", "--set", "stats.min_cell=201")
    assert "fewer than 201 patients" in result.out and "200" not in result.out
    assert files_under(project) == before


def test_private_stats_show_their_noise_and_spend_the_budget(project):
    result = fedcore("stats", "job.toml", "--out", "described", *PRIVATE)
    assert result.status == 0 and fits_a_terminal(result.out) and "ill = 1" not in result.out
    mean, noise, *_ = figures(by_row(tables(project / "described")["Table 1"])["age", MEAN][0])
    assert 0 < abs(mean - pd.read_csv("patients.csv").age.mean()) < 4 * noise < 15
    assert summary(project / "described")["privacy"]["epsilon"] == pytest.approx(5, abs=0.01)


def test_a_patients_rows_stay_on_one_side_and_count_once_under_dp(project):
    table = pd.read_csv("patients.csv").rename_axis("id").reset_index()
    pd.concat(table.assign(age=table.age + visit) for visit in range(5)).to_csv("patients.csv", index=False)
    job = Job.load("job.toml", {"app.patient": "id"})
    rows, _ = examples.load(job.app, project / "patients.csv")
    split = examples.split(rows, 0.5, 0, "s0")
    train, test = ({rows.units[row] for row in side.rows.tolist()} for side in (split.train, split.test))
    assert train and test and not train & test

    assert fedcore("stats", "job.toml", "--out", "exact", "--set", "app.patient=id").status == 0
    assert tables(project / "exact")["Table 1"][0][2] == 1000
    assert fedcore("stats", "job.toml", "--out", "noisy", "--set", "app.patient=id", *PRIVATE).status == 0
    count, noise = (figures(cell)[0] for *_, cell in tables(project / "noisy")["Table 1"][:2])
    assert abs(count - 200) < 4 * noise < 100

    simulate(Job.load("job.toml", {"rounds": 1}), out="run")
    (project / "visits.toml").write_text(
        '[app]\npatient = "id"\n[simulation]\ndata = "patients.csv"\nsplit_by = "site"'
    )
    assert fedcore("evaluate", "run", "visits.toml", "--out", "scored", *PRIVATE).status == 0
    assert summary(project / "scored")["test_rows"] == pytest.approx(200, abs=40)


def test_evaluate_scores_other_clients_as_scikit_learn_does_and_trains_nothing(trained):
    before, result = files_under(trained / "run"), fedcore("evaluate", "run", "others.toml", "--out", "scored")
    assert result.status == 0 and fits_a_terminal(result.out)
    assert "Sensitivity" in result.out and "Odds ratio" not in result.out
    scored = summary(trained / "scored")
    assert scored["test_rows"] == 200
    assert scored["metrics"]["auroc"] == pytest.approx(true_auroc(trained), abs=1e-3)
    assert all(low < scored["metrics"][name] < high for name, (low, high) in scored["intervals"].items())
    assert scored["intervals"].keys() == scored["metrics"].keys()
    assert files_under(trained / "run") == before
    assert fedcore("predict", "scored", "new.csv").out == fedcore("predict", "run", "new.csv").out


def test_a_private_evaluation_has_wider_intervals_that_hold_the_truth(trained):
    assert fedcore("evaluate", "run", "others.toml", "--out", "exact").status == 0
    result = fedcore("evaluate", "run", "others.toml", "--out", "noisy", *PRIVATE)
    assert "carry DP noise" in result.out and fits_a_terminal(result.out)
    (low, high), exact = (summary(trained / name)["intervals"]["auroc"] for name in ("noisy", "exact"))
    assert 0 <= low < true_auroc(trained) < high <= 1 and high - low > exact[1] - exact[0]


def test_evaluate_scores_one_table_at_home(trained):
    result = fedcore("evaluate", "run", "--data", "others.csv")
    assert float(re.search(r"auroc +(\S+)", result.out)[1]) == pytest.approx(true_auroc(trained), abs=1e-3)
    assert "Nothing was sent" in result.out


def test_evaluate_takes_another_threshold_from_the_job_or_the_command(trained):
    risks = pd.Series(map(float, fedcore("predict", "run", "others.csv").out.split()[1:]))
    accuracy = ((risks > 0.2) == pd.read_csv("others.csv").ill).mean()
    (trained / "low.toml").write_text("[app]\nthreshold = 0.2\n" + (trained / "others.toml").read_text())
    for words in ("low.toml", "others.toml --set app.threshold=0.2", "--data others.csv --set app.threshold=0.2"):
        out = fedcore("evaluate", "run", *words.split()).out
        assert re.search(r"accuracy +(\S+)", out)[1] == f"{accuracy:.3f}" and "is over 0.2." in out


def test_evaluate_warns_when_it_scores_the_training_rows(trained):
    for rows in ([], ["job.toml"], ["--data", "patients.csv"]):
        assert "trained on patients.csv" in fedcore("evaluate", "run", *rows).err
    for rows in (["others.toml"], ["--data", "others.csv"]):
        assert "flatter" not in fedcore("evaluate", "run", *rows).err


def test_deployed_stats_and_evaluation_equal_simulated_ones_though_a_client_has_its_own_names_and_codes(tmp_path):
    with Federation(tmp_path) as federation:
        federation.enrol("a", "b", "c")
        job = federation.job_file()
        simulate(Job.load(job), out=tmp_path / "run")
        commands = {"stats": ["stats", job], "scores": ["evaluate", tmp_path / "run", job]}
        for name, command in commands.items():
            assert fedcore(*command, "--out", tmp_path / f"{name}-here").status == 0
        own = pd.read_csv(tmp_path / "b.csv").assign(sex=lambda table: table.sex.map({"M": 1, "F": 2}))
        own.rename(columns={"sex": "Geschlecht"}).to_csv(tmp_path / "b.csv", index=False)
        sidecar = 'format = 1\n[columns]\nsex = { name = "Geschlecht", codes = { 1 = "M", 2 = "F" } }\n'
        (tmp_path / "b.csv.fedcore.toml").write_text(sidecar)
        assert fedcore("client", "schema", tmp_path / "b", "--redraft").status == 0
        for name, command in commands.items():
            clients = federation.attend("a", "b", "c")
            result = fedcore(*command, "--server", tmp_path / "server", "--out", tmp_path / name)
            assert result.status == 0, result.err
            assert tables(tmp_path / name) == tables(tmp_path / f"{name}-here")
            for client in clients:
                client.result()
    for folder in ("server", *commands):
        assert not any(b"Geschlecht" in (held or b"") for held in files_under(tmp_path / folder).values())


def test_bad_input_is_refused_with_advice_and_changes_nothing(trained):
    assert fedcore("stats", "job.toml", "--out", "described").status == 0
    (trained / "unlabelled.csv").write_text("age,sex,ill\n50,F,\n")
    before = files_under(trained)
    for command, advice in {
        "stats absent.toml": "Check the path",
        "stats job.toml --set stats.min_cell=-1": "stats.min_cell",
        "stats job.toml --set privacy.epsilon=1 --set app.columns.site={}": "needs a range",
        "stats job.toml --set simulation.data=new.csv": '"ill"',
        "stats job.toml --set task=train": "sets the task itself",
        "stats job.toml --by age": "is no category",
        "stats job.toml --resume": "Add --out",
        "stats job.toml --out run": "already holds a run",
        "evaluate absent": "not a run folder",
        "evaluate described": "no model",
        "evaluate run --set app.label=sex": "keeps the app",
        "evaluate run --set app={}": "keeps the app",
        "evaluate run --set task=train": "task",
        "evaluate run --server server": "Add --out",
        "evaluate run --data new.csv": '"ill"',
        "evaluate run --data unlabelled.csv": "no rows to score",
        "evaluate run --data others.csv --set seed=1": "only app.threshold",
        "evaluate run --data others.csv --set app.threshold=15": "app.threshold",
        "evaluate run others.toml --data others.csv": "takes no job",
    }.items():
        result = fedcore(*command.split())
        assert (result.status, result.out) == (2, ""), command
        assert advice in " ".join(result.err.split()), command
    assert files_under(trained) == before


def test_the_widest_closing_table_fits_a_terminal(project):
    options = ["--set", "app.objective=regression", "--set", "app.label=age", "--set", "rounds=1", "--baselines"]
    out = fedcore("simulate", "job.toml", "--out", "run", *options, *PRIVATE, "--set", "privacy.epsilon=500").out
    assert fits_a_terminal(out) and "As released, with noise" in out
    assert any(line.count("±") >= 3 for line in out.splitlines())
