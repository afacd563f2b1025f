"""`fedcore report`."""

from pathlib import Path

from fedcore.cli import console
from fedcore.report import write_comparison, write_report
from fedcore.storage.runs import REPORT

COMPARISON = Path("comparison.html")


def write(runs: list[Path], out: Path | None) -> None:
    path = write_report(runs[0], out) if len(runs) == 1 else write_comparison(runs, out or COMPARISON)
    console.show(str(path))


def point_to_report(run: Path) -> None:
    if (run / REPORT).exists():
        console.show(f"Open {run / REPORT} in a browser to read the report.")
