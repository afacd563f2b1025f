"""What a run's folder says of contributors, compression, staleness, blocks and the virtual clock."""

import csv
import json

from fedcore.report import write_report
from tests.report.study import FORMULA, SCRIPT, Page, copy


def rewritten(run, to, rounds, job=("", ""), **summary):
    """The report of a copy that has these rounds, and this change to its job."""
    copy(run, to, rounds=len(rounds), **summary)
    lines = ({"format": 1, "round": number, "status": "updated"} | each for number, each in enumerate(rounds, 1))
    (to / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    (to / "job.toml").write_text((to / "job.toml").read_text().replace(*job))
    return Page(write_report(to))


def test_the_table_of_contributors_agrees_with_the_history_and_keeps_a_formula_as_text(plain):
    history = [json.loads(line) for line in (plain / "metrics.jsonl").read_text().splitlines()]
    counted = [line["round"] for line in history if FORMULA in line["contributors"]]
    expected = [len(counted), counted[0], counted[-1], sum(FORMULA in line["left_out"] for line in history)]
    with (plain / "contributors.csv").open(encoding="utf-8-sig", newline="") as file:
        heading, *rows = csv.reader(file)
    assert heading == ["client", "rounds_counted", "first_round", "last_round", "times_left_out"]
    assert [f"'{FORMULA}", *map(str, expected)] in rows and len(rows) == 4
    assert [FORMULA, *map(str, expected)] in Page(plain).rows


def test_of_a_large_fleet_the_report_lists_those_who_gave_the_most(plain, tmp_path):
    names = [f"v-{number}" for number in range(1000)]
    page = rewritten(plain, tmp_path / "run", [{"contributors": names}, {"contributors": ["v-999"]}])
    listed = [row for row in page.rows if row[0] in names]
    assert (len(listed), listed[0]) == (50, ["v-999", "2", "1", "2", "0"])
    assert "And 950 more" in page.text


def test_an_open_asynchronous_run_claims_nothing_against_a_server_that_cheats(plain, tmp_path):
    rounds = [{"staleness": 0, "clients": 3}, {"staleness": 4, "clients": 9, "left_out": {"d": "stale"}}]
    flags = ("open = false\nasynchronous = false", "open = true\nasynchronous = true")
    text = rewritten(plain, tmp_path / "run", rounds, flags).text
    assert "Even a server that cheats" in Page(plain).text and "Even a server that cheats" not in text
    for words in ("The roster is OPEN", "got the same model", "3.0 rounds old", "thrown away 1 time."):
        assert words in text


def test_blocks_and_compression_are_shown(plain, tmp_path):
    rounds = [{"blocks": {SCRIPT: 3, "head": 5}}, {"blocks": {SCRIPT: 4}}]
    tables = ("[cohort]", "[blocks]\n[compression]\nbits = 4\n[cohort]")
    page = rewritten(plain, tmp_path / "run", rounds, tables)
    assert [SCRIPT, "2", "3", "4"] in page.rows and "script" not in page.tags
    for words in ("1 to 2 blocks", "how much memory", "rounded to 4 bits"):
        assert words in page.text


def test_under_dp_the_time_to_the_target_is_outside_the_guarantee(private, tmp_path):
    clock = {"seconds": 9000, "target": {"metric": "loss", "value": 0.5, "round": 2, "seconds": 150}}
    text = rewritten(private, tmp_path / "run", [{"clock": 60}, {"clock": 150}], clock=clock).text
    for words in (
        "took 2.5 hours",
        "after 2.5 minutes, in round 2",
        "use exact counts and scores, so ε does not cover them",
    ):
        assert words in text
