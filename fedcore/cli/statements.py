"""The server's status and a client's ledger, as tables."""

from collections.abc import Iterable
from typing import Any

from rich import box
from rich.table import Table

from fedcore.cli.console import out, plain
from fedcore.network.server.status import Status

_KINDS = {
    "statistics": "sums over training rows",
    "scale": "size of an update",
    "update": "model update",
    "evaluation": "sums over test rows",
}


def print_status(address: str, running: bool, status: Status, standing: dict[str, str]) -> None:
    out.print(plain(f"The server at {address} is {'running' if running else 'not running'}."))
    if status.job is not None:
        phase = status.phase if running or status.phase not in ("waiting", "training") else "interrupted"
        out.print(plain(f"Job {status.job!r}: {phase}, {status.round} of {status.rounds} rounds done."))
    if status.fingerprint:
        out.print(f"Roster fingerprint: {status.fingerprint}")

    def answer(name: str) -> str:
        if name in status.refused:
            return f"refused: {status.refused[name]}"
        return "awaits its owner's approval" if name in status.undecided else "accepted" * (name in status.accepted)

    _print_table(("Client", "State", "Job"), ((name, state, answer(name)) for name, state in sorted(standing.items())))


def print_ledger(statement: dict[str, Any]) -> None:
    _print_table(
        ("When (UTC)", "Job", "Round", "What left", "Numbers", "Cohort", "DP"),
        (
            (
                _when(release["time"]),
                release["job"],
                release["round"],
                _KINDS.get(release["kind"], release["kind"]),
                f"{release['numbers']:,}",
                release["cohort"],
                "yes" if release["private"] else "no",
            )
            for release in statement["releases"]
        ),
    )
    _print_table(
        ("When (UTC)", "Job", "Run", "ε spent"),
        (
            (
                _when(job["time"]),
                job["name"],
                job["run"][:8],
                "no DP" if job["epsilon"] is None else f"{job['epsilon']:.3g}",
            )
            for job in statement["jobs"]
        ),
    )
    for refusal in statement["data_refusals"]:
        out.print(plain(f"{_when(refusal['time'])}: told the server that the data does not fit {refusal['job']!r}."))
    budget = statement["epsilon_budget"]
    limit = "; no budget is set" if budget is None else f" of {budget:g}, at δ = {statement['delta_budget']:g}"
    out.print(plain(f'Data set "{statement["dataset"]}": spent ε = {statement["epsilon_spent"]:.3g}{limit}.', "bold"))
    if count := statement["releases_without_dp"]:
        out.print(f"{count} releases had no differential privacy, and no ε covers them.")
    if others := statement["other_datasets"]:
        out.print(plain(f"This ledger also has accounts for: {', '.join(others)}."))


def _print_table(headers: tuple[str, ...], rows: Iterable[tuple[Any, ...]]) -> None:
    table = Table(*headers, box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*(plain(str(cell)) for cell in row))
    if table.row_count:
        out.print(table)


def _when(stamp: str) -> str:
    return stamp[:19].replace("T", " ")
