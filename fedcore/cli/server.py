"""`fedcore server ...`."""

import math
import shlex
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Annotated

import typer

from fedcore.cli.arguments import JsonOption, ResumeOption, SetOption, command_group, require_toml
from fedcore.cli.console import log_with_times, say

app = command_group("Coordinate a federation.")

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The server's folder.")]
Name = Annotated[str, typer.Argument(metavar="NAME", help="The client's name.")]
JobId = Annotated[str, typer.Argument(metavar="ID", help="The job's id, as `fedcore server jobs` lists it.")]


@app.command()
def init(
    folder: Folder,
    address: Annotated[str, typer.Option(metavar="HOST:PORT", help="Where clients will dial.")],
    bind: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Where to listen, if not there.")] = None,
) -> None:
    """Make a server's folder, with the federation's certificate authority."""
    from fedcore.network.server import home, listening

    home.init(folder, address, bind)
    say(f"Made a server for {address}. Keep {folder} private, and back it up.")
    if listening.is_own_name(bind or address) and (warning := listening.out_of_reach(bind or address)):
        say(warning)
    say(f"Next, for each client: fedcore server invite {shlex.quote(str(folder))} NAME")


@app.command()
def move(
    folder: Folder,
    address: Annotated[str, typer.Option(metavar="HOST:PORT", help="Where clients will dial from now on.")],
    bind: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Where to listen, if not there.")] = None,
    forget_old: Annotated[bool, typer.Option("--forget-old", help="Stop answering at earlier addresses.")] = False,
) -> None:
    """Give the server a new address. Each client learns it when it next connects."""
    from fedcore.network.server.home import ServerHome

    home = ServerHome(folder)
    settings = home.move(address, bind, forget_old=forget_old)
    say(f"The server's address is now {address}. It listens on {settings.bind} from its next start.")
    if settings.former:
        say(
            f"Keep it running at {settings.former[0][0]} until every client has learnt that. To see who has not: "
            f"fedcore server status {shlex.quote(str(folder))}"
        )


@app.command()
def invite(
    folder: Folder,
    name: Name,
    hours: Annotated[float, typer.Option(min=0, max=24 * 365, help="How long the invitation lasts.")] = 24 * 7,
    uses: Annotated[
        int, typer.Option(metavar="N", min=1, max=100_000, help="Let up to N clients join, as NAME-1, NAME-2...")
    ] = 1,
) -> None:
    """Print an invitation for a client, or for many. Send it as you would a password."""
    from fedcore.network.server.home import ServerHome

    if math.isnan(hours):
        raise typer.BadParameter("give a number.", param_hint="--hours")
    home = ServerHome(folder)
    replaces = name in home.registry.invited()
    print(home.invite(name, timedelta(hours=hours), uses).to_token())
    if replaces:
        say(f"The earlier token for {name} is now void.")
    if uses > 1:
        say(f"Up to {uses:,} clients can join with it. One holder can take several places, so mind who gets it.")
    elif name in home.registry.members():
        say(f"{name} has enrolled before. Using this invitation replaces its keys.")


@app.command()
def revoke(
    folder: Folder,
    name: Annotated[str, typer.Argument(metavar="NAME", help="The name of a client, or of a many-use invitation.")],
    joiners: Annotated[bool, typer.Option("--joiners", help="Also all who joined with that invitation.")] = False,
) -> None:
    """Shut a client out at once, and void its invitation."""
    from fedcore.network.server.home import ServerHome

    home = ServerHome(folder)
    clients = home.revoke(name, joiners=joiners)
    if joiners:
        say(f"The invitation {name} is void. Clients revoked: {clients:,}.")
    elif home.registry.has_joiners(name):
        say(f"{name} is revoked. Those who have joined with it stay; --joiners shuts them out too.")
    else:
        say(f"{name} is revoked. A new invitation would let it back in.")


@app.command()
def run(
    context: typer.Context,
    folder: Folder,
    job: Annotated[Path | None, typer.Argument(metavar="[JOB]", help="Run this job alone, and exit.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="RUN", help="A new folder for the run.")] = None,
    overrides: SetOption = None,
    resume: ResumeOption = False,
    console: Annotated[
        int | None, typer.Option(metavar="PORT", min=0, max=65535, help="Serve the coordinator's page, on loopback.")
    ] = None,
    metrics: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Serve Prometheus metrics here.")] = None,
) -> None:
    """Stay up, enrol clients and work through the queue; or run one job."""
    from fedcore.api.errors import InputError
    from fedcore.network.server.home import ServerHome

    if (job or out or resume or overrides) and not (job and out):
        raise InputError("A run needs both a job and a folder.\nWrite: fedcore server run DIR JOB --out RUN")
    if job and console is not None:
        cure = "Leave out the job and --out, and submit the job on the page or with `fedcore server submit`."
        raise InputError(f"--console is for a server that stays up, and this one would exit after its job.\n{cure}")
    home = ServerHome(folder)
    require_toml(job)

    from fedcore.cli.simulate import following, load_job, print_result
    from fedcore.network.server import hosting
    from fedcore.storage.runs import RunFolder

    log_with_times()
    if console is not None:
        from fedcore.console.coordinator.app import console_of

        link = context.with_resource(console_of(home).serving(console))
        say(f"The coordinator's page is open to whoever has this link, until the server stops:\n{link}")
    if job and out:
        loaded = load_job(job, overrides)
        with following(out) as progress:
            summary = hosting.host(home, loaded, out, resume, metrics, progress)
        print_result(summary, loaded, out, RunFolder(out).read_exhibits())
    else:
        with suppress(KeyboardInterrupt):
            hosting.serve(home, metrics)


@app.command()
def submit(
    folder: Folder,
    job: Annotated[Path, typer.Argument(metavar="JOB", help="The job file.")],
    out: Annotated[Path, typer.Option(metavar="RUN", help="A new folder for the run.")],
    overrides: SetOption = None,
    resume: ResumeOption = False,
) -> None:
    """Add a job to the queue, and print its id."""
    from fedcore.network.server import jobs
    from fedcore.network.server.home import ServerHome

    home = ServerHome(folder)
    require_toml(job)

    from fedcore.cli.simulate import load_job

    print(jobs.submit(home, load_job(job, overrides), out, resume=resume))
    if not home.is_running():
        say(f"The server is not running. Next: fedcore server run {shlex.quote(str(folder))}")


@app.command("jobs")
def list_jobs(folder: Folder, as_json: JsonOption = False) -> None:
    """List the jobs, with each one's state and whom it waits for."""
    from fedcore.cli.jobs import print_jobs
    from fedcore.network.server import jobs
    from fedcore.network.server.home import ServerHome

    print_jobs(jobs.listing(ServerHome(folder)), as_json)


@app.command()
def start(folder: Folder, id: JobId) -> None:
    """Start a job that is waiting, with those who have accepted it."""
    from fedcore.network.server import jobs
    from fedcore.network.server.home import ServerHome

    home = ServerHome(folder)
    jobs.start_now(home, id)
    entry = jobs.find(home, id)
    if len(entry.accepted) < entry.needed:
        say(
            f"Job {id} needs {entry.needed} clients, and has {len(entry.accepted)}. It starts as soon as it has enough."
        )
    else:
        say(f"Job {id} starts as soon as the server is free, with {len(entry.accepted):,} clients.")


@app.command()
def cancel(folder: Folder, id: JobId) -> None:
    """Withdraw a job from the clients, and stop it if it is running."""
    from fedcore.network.server import jobs
    from fedcore.network.server.home import ServerHome

    jobs.cancel(ServerHome(folder), id)
    say(f"Job {id} is cancelled. Each client frees the budget that the job has not spent.")


@app.command()
def status(folder: Folder, as_json: JsonOption = False) -> None:
    """Show who is connected, how far the run is, and who refused it and why."""
    from fedcore.cli.status import print_status

    print_status(folder, as_json)
