"""`fedcore server status`. It imports nothing that loads torch."""

import json
from dataclasses import asdict
from pathlib import Path

from rich import box
from rich.table import Table

from fedcore.cli.console import out, plain
from fedcore.network.server.home import ServerHome
from fedcore.network.server.status import Status, read


def print_status(folder: Path, as_json: bool) -> None:
    home = ServerHome(folder)
    status, running = read(home)
    standing = _standing(home, status)
    if as_json:
        print(json.dumps({"format": 1, "running": running, "clients": standing} | asdict(status), indent=2))
        return
    out.print(plain(f"The server at {home.settings.address} is {'running' if running else 'not running'}."))
    if status.job is not None:
        spent = "" if status.epsilon is None else f", ε = {status.epsilon:.3g}"
        out.print(plain(f'Job "{status.job}": {status.phase}, {status.round} of {status.rounds} rounds done{spent}.'))
    if status.fingerprint:
        out.print(f"Roster fingerprint: {status.fingerprint}")
    table = Table("Client", "State", "Job", box=box.SIMPLE_HEAD)
    for name, state in standing.items():
        table.add_row(plain(name), state, plain(_answer(status, name)))
    out.print(table if standing else "No client has been invited.")


def _standing(home: ServerHome, status: Status) -> dict[str, str]:
    standing = dict.fromkeys(home.registry.invited(), "invited")
    for name, member in home.registry.members().items():
        if member.revoked:
            standing.setdefault(name, "revoked")
        else:
            standing[name] = "connected" if name in status.connected else "not connected"
    return dict(sorted(standing.items()))


def _answer(status: Status, name: str) -> str:
    if name in status.refused:
        return f"refused: {status.refused[name]}"
    return "awaits its owner's approval" if name in status.undecided else "accepted" * (name in status.accepted)
