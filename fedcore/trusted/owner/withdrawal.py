"""Marks a client's runs as left. It imports nothing that loads torch, since rounds go on until the mark is made."""

from pathlib import Path

from fedcore.disk.homes import Home

RUNS, WITHDRAWN = "runs", "withdrawn"


def withdraw(folder: Path) -> bool:
    """Marks every run that was joined and has not completed, and says whether there was one."""
    joined = [job.parent for job in folder.glob(f"{RUNS}/*/job.toml")]
    unfinished = [run for run in joined if not any((run / name).exists() for name in ("summary.json", WITHDRAWN))]
    for run in unfinished:
        Home(run).write(WITHDRAWN, b"")
    return bool(unfinished)
