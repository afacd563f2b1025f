from types import SimpleNamespace

from fedcore.cli import progress


def test_a_log_gets_a_line_for_each_tenth_of_a_run_and_after_a_silent_minute(monkeypatch, capsys):
    clock = SimpleNamespace(monotonic=lambda: seconds)
    monkeypatch.setattr(progress, "time", clock)
    line, seconds = {"status": "updated", "metrics": {}, "train_loss": None, "epsilon": None, "clock": None}, 0
    with progress.show_progress() as shown:
        for done in range(1, 11):
            seconds += 25
            shown.rounds(done, 100, line)
    assert capsys.readouterr().err.splitlines() == [f"Round {done}/100" for done in (3, 6, 9, 10)]
