"""`fedcore simulate`."""

from pathlib import Path

import typer

from fedcore.api.errors import InputError
from fedcore.api.job import Job
from fedcore.api.jobfile import parse_value
from fedcore.cli import console
from fedcore.cli.closing import print_closing
from fedcore.cli.progress import show_progress
from fedcore.simulation.run import run
from fedcore.storage.runs import CHECKPOINT

INTERRUPTED = 130


def load_job(path: Path, assignments: list[str] | None) -> Job:
    overrides = {}
    for assignment in assignments or []:
        key, equals, value = assignment.partition("=")
        if not (equals and key.strip()):
            raise InputError(f'--set "{assignment}": this is not KEY=VALUE.\nWrite it as in --set train.lr=0.05.')
        overrides[key.strip()] = parse_value(value.strip())
    return Job.load(path, overrides)


def run_simulation(job: Job, out: Path | None, baselines: bool, resume: bool) -> None:
    try:
        with show_progress() as progress:
            result = run(job, out, baselines, resume, progress)
    except KeyboardInterrupt:
        saved = out is not None and (out / CHECKPOINT).exists()
        console.say("Stopped. Run the same command with --resume to carry on." if saved else "Stopped.")
        raise typer.Exit(INTERRUPTED) from None
    print_closing(result.summary)
    if out:
        console.out.print(console.plain(f"The model and its metrics are in {out}"), soft_wrap=True)
