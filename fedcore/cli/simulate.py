"""`fedcore simulate`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import typer

from fedcore.api.job import Job
from fedcore.api.jobfile import parse_assignment
from fedcore.cli import console
from fedcore.cli.closing import print_closing
from fedcore.cli.progress import show_progress
from fedcore.cli.report import point_to_report
from fedcore.report.board import charting
from fedcore.simulation.run import Run, run
from fedcore.storage import spreadsheets
from fedcore.storage.journal import Progress
from fedcore.storage.runs import CHECKPOINT


def load_job(path: Path, assignments: list[str] | None, preset: Mapping[str, Any] | None = None) -> Job:
    return Job.load(path, dict(preset or {}) | parse_overrides(assignments))


def parse_overrides(assignments: list[str] | None) -> dict[str, Any]:
    return dict(map(parse_assignment, assignments or []))


def run_simulation(job: Job, out: Path | None, baselines: bool, resume: bool, tensorboard: bool = False) -> Run:
    with following(out) as progress, charting(out if tensorboard else None, progress) as observer:
        result = run(job, out, baselines, resume, observer)
    print_result(result.summary, job, out, result.exhibits)
    return result


@contextmanager
def following(out: Path | None) -> Iterator[Progress]:
    """Shows a run's progress, and ends the command cleanly on Ctrl-C or SIGTERM."""
    try:
        with show_progress() as progress:
            yield progress
    except KeyboardInterrupt:
        saved = out is not None and (out / CHECKPOINT).exists()
        console.say("Stopped. Run the same command with --resume to carry on." if saved else "Stopped.")
        raise typer.Exit(console.INTERRUPTED) from None


def print_result(summary: dict[str, Any], job: Job, out: Path | None, exhibits: list[dict[str, Any]]) -> None:
    print_closing(summary, job, exhibits, is_kept=out is not None)
    if out:
        console.show(f"The model and its metrics are in {out}")
        if files := [str(out / name) for name in spreadsheets.FILES if (out / name).exists()]:
            console.show(f"Results as CSV: {', '.join(files)}")
        point_to_report(out)
