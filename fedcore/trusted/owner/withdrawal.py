"""Marks a client's runs as left. It imports nothing that loads torch, since rounds go on until the mark is made."""

from pathlib import Path

from fedcore.disk.homes import Home
from fedcore.disk.trail import Trail, account

RUNS, WITHDRAWN = "runs", "withdrawn"


def withdraw(folder: Path, only: str = "*") -> bool:
    """Marks every run that was joined and has not completed, and says whether there was one.

    `only` is the name of one run's folder.
    """
    joined = [job.parent for job in folder.glob(f"{RUNS}/{only}/job.toml")]
    unfinished = [run for run in joined if not any((run / name).exists() for name in ("summary.json", WITHDRAWN))]
    for run in unfinished:
        Home(run).write(WITHDRAWN, b"")
    return bool(unfinished)


def withdraw_on_record(folder: Path, only: str = "*", by: str | None = None) -> bool:
    """Like `withdraw`. The marks come first, so that a damaged trail cannot keep a client in a run."""
    earlier = set(folder.glob(f"{RUNS}/*/{WITHDRAWN}"))
    if not withdraw(folder, only):
        return False
    trail = Trail(folder)
    # A run's folder is named for the first half of its id.
    ids = {str(event.get("run"))[:32]: event.get("run") for event in trail.read()}
    for mark in sorted(set(folder.glob(f"{RUNS}/*/{WITHDRAWN}")) - earlier):
        trail.append("withdrawn", run=ids.get(mark.parent.name, mark.parent.name), by=by or account())
    return True
