"""Runs the owner's own command when an offer needs a person."""

import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from fedcore.trusted.owner.policy import Notify

log = logging.getLogger("fedcore")

_LONGEST_VALUE = 500


def notify(options: Notify, folder: Path, facts: Mapping[str, str], description: str) -> threading.Thread | None:
    """Returns at once, and never raises. A server chose some of the text, so none of it is among the arguments."""
    if not options.command:
        return None
    variables = {f"FEDCORE_{key.upper()}": _one_line(value) for key, value in facts.items()}
    thread = threading.Thread(target=_run, args=(options, folder, variables, description), daemon=True)
    thread.start()
    return thread


def _run(options: Notify, folder: Path, variables: dict[str, str], description: str) -> None:
    try:
        process = subprocess.Popen(
            options.command or (),
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            cwd=folder,
            env=os.environ | variables | {"FEDCORE_FOLDER": str(folder.absolute())},
            start_new_session=True,
        )
    except (OSError, ValueError) as error:
        log.warning("notify.command could not be started (%s). The offer is waiting all the same.", error)
        return
    # A timer, since on Windows `communicate` ignores its timeout while the command leaves its input unread.
    timer = threading.Timer(options.timeout, _stop, (process, options.timeout))
    timer.daemon = True
    timer.start()
    process.communicate(f"{description}\n".encode(errors="backslashreplace"))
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
