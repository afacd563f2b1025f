"""`fedcore check`."""

import shlex
from pathlib import Path

from fedcore.api.job import Job
from fedcore.cli.console import say, show
from fedcore.simulation.checking import check


def check_job(path: Path, job: Job, data: Path | None) -> None:
    found = check(job, data)
    lines = [*filter(None, [found.rows, found.outcome]), "", found.read, "", "What would leave each client:"]
    lines += [f"  - {release}" for release in found.leaves]
    lines += ["", *found.protection, *found.warnings]
    verdict = f"{path} is valid" + (f", and {data or 'its data'} fits it" if found.has_data else "")
    show("\n".join(lines))
    show(f"\n{verdict}. Nothing was trained or sent.", "bold")
    if not found.has_data:
        say(f"To check a table too: fedcore check {shlex.quote(str(path))} --data TABLE")
