import re

from tests.support.commands import fedcore


def test_the_demo_shows_what_federating_gains_and_leaves_no_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = fedcore("demo")
    assert (result.status, list(tmp_path.iterdir())) == (0, [])
    assert "569 real patients" in result.err and "SIMULATED hospitals" in result.err
    assert "Secure aggregation: on" in result.out and "ε = 3," in result.out

    wrong = {label: float(count) for count, label in re.findall(r"(?m)^ *(\d+\.\d)  ([a-z].*)$", result.out)}
    assert wrong["federated"] < wrong["each hospital alone"] - 1
    assert abs(wrong["federated"] - wrong["all data pooled"]) < 1.5
    # Always answering "benign" gets 37 wrong.
    assert wrong["federated, with DP at ε = 3"] < 20


def test_the_demo_keeps_a_report_when_given_a_folder_and_never_overwrites_it(tmp_path, monkeypatch, charts):
    monkeypatch.setattr("fedcore.cli.demo.ROUNDS", 1)
    result = fedcore("demo", "--out", tmp_path / "demo")
    assert result.status == 0 and str(tmp_path / "demo/report.html") in result.out
    assert "Breast cancer demo" in (tmp_path / "demo/report.html").read_text(encoding="utf-8")
    assert fedcore("demo", "--out", tmp_path / "demo").status == 2
