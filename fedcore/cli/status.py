"""`fedcore server status`. It imports nothing that loads torch."""

import json
from dataclasses import asdict
from pathlib import Path

from rich import box
from rich.table import Table

from fedcore.cli.console import out, plain
from fedcore.network.server.home import ServerHome
from fedcore.network.server.status import Status, read
from fedcore.privacy.notation import rounded_up


def print_status(folder: Path, as_json: bool) -> None:
    home = ServerHome(folder)
    status, running = read(home)
    invited = home.registry.invited()
    fleets = {name: places for name, places in invited.items() if places.uses > 1}
    standing = _standing(home, status, invited.keys() - fleets.keys())
    if as_json:
        invitations = {name: asdict(places) for name, places in fleets.items()}
        whole = {"format": 1, "running": running, "clients": standing, "invitations": invitations} | asdict(status)
        print(json.dumps(whole, indent=2))
        return
    out.print(plain(f"The server at {home.settings.address} is {'running' if running else 'not running'}."))
    if status.job is not None:
        spent = "" if status.epsilon is None else f", ε = {rounded_up(status.epsilon)}"
        out.print(plain(f'Job "{status.job}": {status.phase}, {status.round} of {status.rounds} rounds done{spent}.'))
    if status.fingerprint:
        out.print(f"Roster fingerprint: {status.fingerprint}")
    for name, places in fleets.items():
        out.print(plain(f'Invitation "{name}": {places.used:,} of {places.uses:,} places taken.'))
    table = Table("Client", "State", "Job", box=box.SIMPLE_HEAD)
    if status.contributed:
        table.add_column("Rounds", justify="right")
    for name, state in standing.items():
        rounds = [f"{status.contributed[name]:,}"] if name in status.contributed else []
        table.add_row(plain(name), state, plain(_answer(status, name)), *rounds)
    out.print(table if standing else "No client has joined." if fleets else "No client has been invited.")


def _standing(home: ServerHome, status: Status, invited: set[str]) -> dict[str, str]:
    standing = dict.fromkeys(invited, "invited")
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
