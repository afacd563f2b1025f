import json
from unittest import mock

from fedcore import simulate
from fedcore.storage import dates
from tests.support.toy import toy_job


def test_a_run_keeps_its_start_and_its_end_moves_only_with_more_rounds(tmp_path):
    out = tmp_path / "run"

    def run_on(day, rounds, resume=True):
        with mock.patch("fedcore.storage.journal.stamp", return_value=f"2027-03-0{day}T10:00:00+00:00"):
            simulate(toy_job(tmp_path, rounds=rounds), out=out, resume=resume)
        stored = json.loads((out / dates.FILE).read_text())
        return [stored[key] and int(stored[key][8:10]) for key in ("started", "ended")]

    assert [run_on(1, 1, resume=False), run_on(2, 1), run_on(3, 2)] == [[1, 1], [1, 1], [1, 3]]
    assert "Started 2027-03-01 10:00 UTC · Ended 2027-03-03 10:00 UTC" in (out / "report.html").read_text()
    (out / dates.FILE).unlink()
    assert run_on(4, 3) == [None, 4]
