"""A progress bar on a terminal, and a few plain lines anywhere else."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import rich.progress as bars

from fedcore.cli.console import err, plain, say
from fedcore.storage.journal import Progress
from fedcore.sweep.run import SweepProgress

_LONGEST_SILENCE = 60.0
"""Seconds. A tenth of a deployed run may take hours."""


class _Bars(Progress):
    def __init__(self, display: bars.Progress) -> None:
        self._display = display
        self._tasks: dict[str, bars.TaskID] = {}
        self._last_line = time.monotonic()

    def rounds(self, done: int, total: int, line: dict[str, Any] | None) -> None:
        if line and line["status"] in ("spent", "finished"):
            self._show_early_end("Finished" if line["status"] == "finished" else "Ended early", _headline(line))
        elif line or err.is_terminal:
            self._show("Round", done, total, _headline(line) if line else "")

    def baselines(self, done: int, total: int) -> None:
        self._show("Baseline", done, total, "")

    def _show_early_end(self, how: str, note: str) -> None:
        """Such a line has the last round's number, though the rounds before it were not all run."""
        note = f"{how}  {note}".rstrip()
        if err.is_terminal and "Round" in self._tasks:
            self._display.update(self._tasks["Round"], note=plain(note).plain)
        else:
            say(note)

    def _show(self, label: str, done: int, total: int, note: str) -> None:
        if not err.is_terminal:
            overdue = time.monotonic() - self._last_line > _LONGEST_SILENCE
            if done and (overdue or done == total or done % max(total // 10, 1) == 0):
                self._last_line = time.monotonic()
                say(f"{label} {done}/{total}  {note}".rstrip())
            return
        self._display.start()
        if label not in self._tasks:
            self._tasks[label] = self._display.add_task(label, total=total, completed=done, note="")
        self._display.update(self._tasks[label], completed=done, note=plain(note).plain)


class _SweepBars(_Bars, SweepProgress):
    def runs(self, done: int, total: int, note: str) -> None:
        if err.is_terminal:
            self._show("Runs", done, total, note)
        elif done < total:
            say(f"Run {done + 1}/{total}  {note}")

    def rounds(self, done: int, total: int, line: dict[str, Any] | None) -> None:
        if err.is_terminal:
            if line is None and "Round" in self._tasks:
                self._display.reset(self._tasks["Round"], total=total, completed=done)
            super().rounds(done, total, line)


@contextmanager
def show_progress() -> Iterator[Progress]:
    with _display() as display:
        yield _Bars(display)


@contextmanager
def show_sweep() -> Iterator[SweepProgress]:
    with _display() as display:
        yield _SweepBars(display)


@contextmanager
def _display() -> Iterator[bars.Progress]:
    display = bars.Progress(
        bars.TextColumn("{task.description}"),
        bars.BarColumn(bar_width=24),
        bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(elapsed_when_finished=True, compact=True),
        bars.TextColumn("{task.fields[note]}", markup=False),
        console=err,
        redirect_stdout=False,
    )
    try:
        yield display
    finally:
        if display.live.is_started:
            display.stop()


def _headline(line: dict[str, Any]) -> str:
    figures = dict(list(line["metrics"].items())[:1]) | {"train loss": line["train_loss"], "ε": line["epsilon"]}
    parts = [f"{name} {value:.3g}" for name, value in figures.items() if value is not None]
    return "  ".join(parts if line["clock"] is None else [*parts, f"clock {duration(line['clock'])}"])


def duration(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:.3g} s"
