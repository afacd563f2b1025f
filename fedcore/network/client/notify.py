"""Runs the owner's own command when an offer needs a person."""

import logging
import os
import shlex
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fedcore.disk.access import other_owner
from fedcore.trusted.owner.consent import Proposal
from fedcore.trusted.owner.home import ClientHome, Pending
from fedcore.trusted.owner.policy import Notify

log = logging.getLogger("fedcore")

_LONGEST_VALUE = 500


@contextmanager
def notifying(home: ClientHome, proposal: Proposal) -> Iterator[None]:
    """Starts the command if a new question is put to the owner within. A question outlasts a restart."""

    def question() -> Pending | None:
        return home.question(proposal.question) or home.question(proposal.terms)

    earlier = question()
    try:
        yield
    finally:
        if not earlier and (pending := question()) and (options := home.policy().notify).command:
            _start(options, home, pending)


def _start(options: Notify, home: ClientHome, pending: Pending) -> None:
    """The server chose the job's name, so it is never among the arguments. Nothing here follows from the data."""
    folder, name = str(home.path.absolute()), home.settings.name
    variables = {"JOB": _one_line(pending.name), "CODE": pending.code, "CLIENT": _one_line(name), "FOLDER": folder}
    message = (
        f'The job "{variables["JOB"]}" is waiting for an answer from {name}. Its code is {pending.code}.\n'
        f"To read it, open the client's console, or run: fedcore client approve {shlex.quote(folder)}\n"
    )
    environment = os.environ | {f"FEDCORE_{key}": value for key, value in variables.items()}
    # Not a daemon: a client that is about to exit must still send the message, and hold it to its time limit.
    threading.Thread(target=_run, args=(options, folder, environment, message), name="notify").start()


def _run(options: Notify, folder: str, environment: dict[str, str], message: str) -> None:
    try:
        # The folder's owner chose the command, and must not become root by it.
        owner = other_owner(Path(folder))
        process = subprocess.Popen(
            options.command or (),
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            cwd=folder,
            env=environment,
            start_new_session=True,
            user=owner.st_uid if owner else None,
            group=owner.st_gid if owner else None,
            extra_groups=[] if owner else None,
        )
    except (OSError, ValueError) as error:
        log.warning("notify.command could not be started (%s). The offer is waiting all the same.", error)
        return
    # A timer, since on Windows `communicate` ignores its timeout while the command leaves its input unread.
    timer = threading.Timer(options.timeout, _stop, (process, options.timeout))
    timer.daemon = True
    timer.start()
    process.communicate(message.encode(errors="backslashreplace"))
    timer.cancel()
    if process.returncode:
        log.warning("notify.command ended with status %d. The offer is waiting all the same.", process.returncode)


def _stop(process: subprocess.Popen[bytes], seconds: float) -> None:
    log.warning("notify.command is being stopped after %g s, which is notify.timeout.", seconds)
    with suppress(OSError):
        if sys.platform == "win32":
            process.kill()
        else:
            os.killpg(process.pid, signal.SIGKILL)


def _one_line(text: str) -> str:
    """A line break could add a header to a mail, and an environment holds only what the system can encode."""
    line = "".join(character if character.isprintable() else " " for character in text[:_LONGEST_VALUE])
    return line.encode(sys.getfilesystemencoding(), "replace").decode(sys.getfilesystemencoding())
