import pytest

from tests.support import newton
from tests.support.commands import fedcore, files_under


def test_check_shows_the_rows_and_what_would_leave_and_writes_nothing(project):
    before = files_under(project)
    result = fedcore("check", "job.toml")
    assert result.status == 0
    for text in ("Rows used: 200", "s0 (50)", "in each of 3 rounds", "NO differential privacy"):
        assert text in result.out
    assert files_under(project) == before


def test_check_states_the_privacy_cost(project):
    assert "ε = 2.5" in fedcore("check", "job.toml", "--set", "privacy.epsilon=2.5").out


def test_check_counts_all_that_it_dropped_clamped_or_read_as_missing(project):
    (project / "own.csv").write_text("Ward 3\nage,sex,ill\n130,F,1\n?,M,0\n40,,0\n50,F,\n60,F,1\n")
    result = fedcore("check", "job.toml", "--data", "own.csv")
    assert (result.status, "Rows used: 4." in result.out) == (0, True)
    for text in ("1 title row", '1 row with no "ill"', '1 value above 100 in "age"', '"?" in age (1)', "sex (1)"):
        assert text in result.err


def test_check_lists_the_problems_of_the_job_and_of_every_file_at_once(project):
    (project / "a.csv").write_text("age,sex,ill\n7O,F,1\n40,X,0\n")
    (project / "b.csv").write_text("age,ill\n40,0\n")
    files = 'simulation.files={ a = "a.csv", b = "b.csv", c = "absent.csv" }'
    result = fedcore("check", "job.toml", "--set", files, "--set", "privacy.epsilon=1", "--set", "app.columns.age={}")
    assert (result.status, result.out) == (2, "")
    for text in ("needs a range", '"7O" is not', '"X" is not', 'no column "sex"', "absent.csv: cannot read"):
        assert result.err.count(text) == 1


@pytest.mark.parametrize("table", ["age,sex,ill\n", "age,sex,ill\n40,F,\n"])
def test_a_table_with_no_usable_rows_is_refused(project, table):
    (project / "own.csv").write_text(table)
    result = fedcore("check", "job.toml", "--data", "own.csv")
    assert (result.status, "no rows to use" in result.err) == (2, True)


def test_a_clients_table_is_read_as_when_deployed_so_classes_are_not_guessed(project):
    (project / "own.csv").write_text("age,sex,ill\n40,F,well\n70,M,sick\n")
    result = fedcore("check", "job.toml", "--data", "own.csv")
    assert (result.status, "name the two classes" in result.err) == (2, True)


def test_a_job_with_no_data_is_checked_alone(project):
    job = project / "job.toml"
    job.write_text(job.read_text().partition("[simulation]")[0])
    result = fedcore("check", job)
    assert (result.status, "No data was read" in result.out) == (0, True)


def test_one_sidecar_serves_check_simulate_and_predict_and_stays_out_of_the_run(project):
    table = project / "patients.csv"
    table.write_text(table.read_text().replace("site,age", "Klinik,Alter").replace(",F,", ",w,"))
    (project / "patients.csv.fedcore.toml").write_text('[columns]\nsite = "Klinik"\nage = "Alter"\nsex.codes.w = "F"')
    assert fedcore("check", "job.toml", "--data", table).status == 0
    assert fedcore("simulate", "job.toml", "--out", "run", "--set", "rounds=1").status == 0
    assert len(fedcore("predict", "run", table).out.splitlines()) == 201
    assert not any(b"Alter" in contents for contents in files_under(project / "run").values() if contents)


@pytest.mark.parametrize(
    ("small", "options", "said"),
    [
        (0, [], ['set jobs.without_dp = "statistics"', "no client would refuse it"]),
        (1, [], ["1 of 5 clients would refuse", "t0: There are 8 rows for 3 parameters", "Use fewer terms"]),
        (7, [], ["7 of 11 clients would refuse", "The same goes for 2 more."]),
        (1, ["--set", "task=stats"], ["t0: It has 8 usable rows, and jobs.min_rows is 10."]),
        (0, ["--set", "stats.min_cell=2"], ['without_dp = "any"', "every client would refuse", "Raise stats.min_cell"]),
    ],
)
def test_check_says_who_would_refuse_under_the_rules_for_statistics_and_why(project, small, options, said):
    with (project / "patients.csv").open("a") as table:
        table.writelines(f"t{site},{30 + 7 * row},F,{row % 2}\n" for site in range(small) for row in range(8))
    with newton.installed(project / "site-packages"):
        result = fedcore(
            "check", "job.toml", "--set", "algorithm.name=newton", "--set", "app.test_fraction=0", *options
        )
    assert result.status == 0
    assert [words for words in said if words not in " ".join(result.out.split())] == []
