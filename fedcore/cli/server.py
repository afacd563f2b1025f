"""`fedcore server ...`."""

import json
import shlex
from contextlib import suppress
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from typing import Annotated

import typer

from fedcore.cli.arguments import JsonOption, ResumeOption, SetOption, command_group
from fedcore.cli.console import log_with_times, say

app = command_group("Coordinate a federation.")

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The server's folder.")]
Name = Annotated[str, typer.Argument(metavar="NAME", help="The client's name.")]


@app.command()
def init(
    folder: Folder,
    address: Annotated[str, typer.Option(metavar="HOST:PORT", help="Where clients will dial.")],
    bind: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Where to listen, if not there.")] = None,
) -> None:
    """Make a server's folder, with the federation's certificate authority."""
    from fedcore.network.server import home

    home.init(folder, address, bind)
    say(f"Made a server for {address}. Keep {folder} private, and back it up.")
    say(f"Next, for each client: fedcore server invite {shlex.quote(str(folder))} NAME")


@app.command()
def invite(
    folder: Folder,
    name: Name,
    hours: Annotated[float, typer.Option(min=0, max=24 * 365, help="How long the invitation lasts.")] = 24 * 7,
) -> None:
    """Print a one-use invitation for a client. Send it as you would a password."""
    from fedcore.network.server.home import ServerHome

    home = ServerHome(folder)
    print(home.invite(name, timedelta(hours=hours)).to_token())
    if name in home.registry.members():
        say(f"{name} has enrolled before. Using this invitation replaces its keys.")


@app.command()
def revoke(folder: Folder, name: Name) -> None:
    """Shut a client out at once, and void its invitation."""
    from fedcore.network.server.home import ServerHome

    ServerHome(folder).registry.revoke(name)
    say(f"{name} is revoked. A new invitation would let it back in.")


@app.command()
def run(
    folder: Folder,
    job: Annotated[Path | None, typer.Argument(metavar="[JOB]", help="Without a job the server only enrols.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="RUN", help="A new folder for the run.")] = None,
    overrides: SetOption = None,
    resume: ResumeOption = False,
    metrics: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Serve Prometheus metrics here.")] = None,
) -> None:
    """Enrol clients, and run a job with them."""
    from fedcore.api.errors import InputError
    from fedcore.cli.simulate import following, load_job, print_result
    from fedcore.network.server import hosting
    from fedcore.network.server.home import ServerHome

    home = ServerHome(folder)
    log_with_times()
    if job and out:
        loaded = load_job(job, overrides)
        with following(out) as progress:
            summary = hosting.host(home, loaded, out, resume, metrics, progress)
        print_result(summary, out)
    elif job or out or resume or overrides:
        raise InputError("A run needs both a job and a folder.\nWrite: fedcore server run DIR JOB --out RUN")
    else:
        with suppress(KeyboardInterrupt):
            hosting.enrol_only(home, metrics)


@app.command()
def status(folder: Folder, as_json: JsonOption = False) -> None:
    """Show who is connected, how far the run is, and who refused it and why."""
    from fedcore.cli.statements import print_status
    from fedcore.network.server.home import ServerHome
    from fedcore.network.server.status import read

    home = ServerHome(folder)
    current, running = read(home)
    standing = dict.fromkeys(home.registry.invited(), "invited")
    for name, member in home.registry.members().items():
        standing[name] = "revoked" if member.revoked else "connected" if name in current.connected else "not connected"
    if as_json:
        print(json.dumps({"format": 1, "running": running, "clients": standing} | asdict(current), indent=2))
    else:
        print_status(home.settings.address, running, current, standing)
