"""`fedcore client ...`."""

import json
import os
import shlex
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from fedcore.cli.arguments import JsonOption, command_group
from fedcore.cli.console import INTERRUPTED, err, log_with_times, plain, say, show

app = command_group("Take part in a federation, on your own terms.")

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The client's folder.")]


@app.command()
def join(
    folder: Folder,
    token: Annotated[str, typer.Argument(metavar="TOKEN", help="The invitation, or - to read it from standard input.")],
    data: Annotated[Path, typer.Option(metavar="PATH", help="What the client app reads.")],
    max_epsilon: Annotated[float | None, typer.Option(metavar="E", help="The data's total privacy budget.")] = None,
    auto_approve: Annotated[bool, typer.Option("--auto-approve", help="Accept jobs that fit the policy.")] = False,
    allow_open: Annotated[
        bool, typer.Option("--allow-open", help="Allow runs that anyone invited may join, on the server's word.")
    ] = False,
    allow_asynchronous: Annotated[
        bool, typer.Option("--allow-asynchronous", help="Allow rounds in which clients get different models.")
    ] = False,
    threads: Annotated[int | None, typer.Option(metavar="N", min=1, max=1024, help="The most threads to use.")] = None,
    memory: Annotated[float | None, typer.Option(metavar="MB", help="The most memory to train in.")] = None,
    upload_mbps: Annotated[
        float | None, typer.Option(metavar="RATE", min=0.001, help="The fastest upload, in megabits a second.")
    ] = None,
) -> None:
    """Make a client's folder, keys and policy, and enrol with the server."""
    from fedcore.network.client import joining
    from fedcore.network.client.home import POLICY

    choices = {
        "budget.epsilon": max_epsilon,
        "jobs.auto_approve": auto_approve,
        "jobs.allow_open": allow_open,
        "jobs.allow_asynchronous": allow_asynchronous,
        "limits.threads": threads,
        "limits.memory": memory,
        "limits.upload_mbps": upload_mbps,
    }
    home = joining.join(folder, sys.stdin.read(1 << 16) if token == "-" else token, data, choices)
    policy = home.policy()
    say(f"Joined {home.settings.address} as {home.settings.name}. Your policy is {folder / POLICY}")
    if policy.budget.epsilon is None:
        say("It sets no privacy budget, so jobs without differential privacy are allowed.")
    if policy.jobs.auto_approve:
        say("It accepts new peers without asking, so it trusts the server not to invent any.")
    if policy.jobs.allow_open:
        say("It allows open rosters, in which a server that invents clients can take this one's masks off.")
    if policy.jobs.allow_asynchronous:
        say("It allows asynchronous rounds, in which a server can single this client out with a model of its own.")
    say(f"Next: fedcore client run {shlex.quote(str(folder))}")


@app.command()
def run(
    folder: Folder,
    once: Annotated[bool, typer.Option("--once", help="Exit after one job ends or is refused.")] = False,
) -> None:
    """Connect to the server, and take part in the jobs that the policy and the owner allow."""
    from fedcore.network.client.home import ClientHome
    from fedcore.network.client.service import Service

    log_with_times()
    attended = sys.stdin is not None and sys.stdin.isatty() and err.is_terminal
    with suppress(KeyboardInterrupt):
        Service(ClientHome(folder), once, _confirm if attended else None).run()
        return
    say("Stopped. Run the same command to carry on.")
    raise typer.Exit(INTERRUPTED if once else 0)


@app.command()
def approve(
    folder: Folder,
    code: Annotated[str | None, typer.Argument(metavar="[CODE]", help="The job's code, to approve unasked.")] = None,
    reject: Annotated[bool, typer.Option("--reject", help="Say no.")] = False,
) -> None:
    """Read the job that is waiting for your approval, and answer."""
    from fedcore.api.errors import InputError
    from fedcore.network.client.home import ClientHome, OwnersAnswer

    home = ClientHome(folder)
    pending = home.pending()
    if pending is None:
        raise InputError(
            f"{folder}: no job is waiting for approval.\nA job shows here once `fedcore client run` is offered it."
        )
    if code not in (None, pending.code):
        raise InputError(
            f'{folder}: the job that is waiting does not have the code "{code}".\nLeave the code out to read it.'
        )
    approved = not reject and (code is not None or _confirm(pending.description))
    home.answer(OwnersAnswer(pending.terms, approved))
    say("Approved, for one run." if approved else "Rejected.")
    if approved and not home.is_running():
        say(f"Next: fedcore client run {shlex.quote(str(folder))}")


@app.command()
def withdraw(folder: Folder) -> None:
    """Leave the run under way, for good. What has been sent already cannot be taken back."""
    from fedcore.network.client import withdrawal

    if withdrawn := withdrawal.withdraw(folder):
        say("Withdrawn. The client sends nothing more for this run.")

    from fedcore.api.errors import InputError
    from fedcore.network.client.home import ClientHome

    home = ClientHome(folder)
    home.ledger(home.policy()).close()
    if not withdrawn:
        raise InputError(
            f"{folder}: this client is in no unfinished run.\nTo take no more jobs, stop `fedcore client run`."
        )


@app.command()
def ledger(folder: Folder, as_json: JsonOption = False) -> None:
    """Show the privacy budget, and everything that has left."""
    from fedcore.cli.statements import print_ledger
    from fedcore.network.client.home import ClientHome

    home = ClientHome(folder)
    statement = home.ledger(home.policy()).statement()
    if as_json:
        print(json.dumps(statement, indent=2))
    else:
        print_ledger(statement)


@app.command()
def score(
    folder: Folder,
    run: Annotated[Path | None, typer.Argument(metavar="[RUN]", help="One of DIR/runs; the latest by default.")] = None,
) -> None:
    """Show how a shared model does on this client's own held-out rows. Nothing is sent."""
    from fedcore.api.errors import InputError
    from fedcore.cli.study import score_at_home
    from fedcore.network.client.home import ClientHome
    from fedcore.storage.runs import MODEL

    home = ClientHome(folder)
    models = sorted(folder.glob(f"runs/*/{MODEL}"), key=lambda path: path.stat().st_mtime)
    if run is None and not models:
        raise InputError(f"{folder}: this client has no model yet.\nIt gets one when a run that it joined completes.")
    score_at_home(run or models[-1].parent, home.policy().data.path, home.settings.name)


@app.command()
def roster(folder: Folder) -> None:
    """Show the fingerprint of the last roster accepted, to compare with the other clients' owners."""
    from fedcore.network.client.home import ClientHome
    from fedcore.network.roster import fingerprint

    trust = ClientHome(folder).trust()
    if trust.roster:
        keys = {name: bytes.fromhex(trust.peers[name]) for name in trust.roster}
        show(f"{fingerprint(keys)}\n{', '.join(trust.roster)}")
    else:
        say("No roster is pinned yet. The first job that this client accepts pins one, unless it is open.")


def _confirm(description: str) -> bool:
    from fedcore.api.errors import InputError

    if os.name == "posix" and sys.stdin.isatty():
        import termios

        # A "yes" typed before the job was shown must not approve it.
        termios.tcflush(sys.stdin, termios.TCIFLUSH)
    err.print(plain(f"\n{description}\n"))
    while True:
        err.print("Take part? [yes/no] ", end="")
        if not (line := sys.stdin.readline()):
            raise InputError("\nNo answer was given.\nType yes or no, or give `fedcore client approve` the job's code.")
        if (answer := line.strip().lower()) in ("y", "yes", "n", "no"):
            return answer.startswith("y")
