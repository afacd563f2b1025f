"""Asks a client's owner at the terminal whether to take part in a job."""

import select
import sys

from fedcore.api.errors import InputError
from fedcore.cli.console import err, plain


def confirm(description: str) -> bool:
    """Waits for a yes or a no."""
    _show(description)
    while (answer := _read_answer()) is None:
        pass
    return answer


class Terminal:
    """A prompt that never waits, so that the client hears of it if the job is withdrawn in the meantime."""

    def __init__(self) -> None:
        self._shown: str | None = None
        self._is_stale = False
        """Whether the next line typed may be meant for a job that has gone."""

    def __call__(self, description: str) -> bool | None:
        if self._shown not in (None, description) and not self._is_stale:
            self._is_stale = True
            err.print("\nThe job above is no longer waiting as it was shown. Press Enter to read the one that is.")
        if self._is_stale:
            if not _has_line():
                return None
            _read_line()
            self._shown, self._is_stale = None, False
        if self._shown is None:
            self._shown = description
            _show(description)
        answer = _read_answer() if _has_line() else None
        if answer is not None:
            self._shown = None
        return answer


def _show(description: str) -> None:
    if sys.platform != "win32" and sys.stdin.isatty():
        import termios

        # A "yes" typed before the job was shown must not approve it.
        termios.tcflush(sys.stdin, termios.TCIFLUSH)
    err.print(plain(f"\n{description}\n"))
    _ask()


def _ask() -> None:
    err.print("Take part? [yes/no] ", end="")


def _read_answer() -> bool | None:
    if (answer := _read_line().strip().lower()) in ("y", "yes", "n", "no"):
        return answer.startswith("y")
    _ask()
    return None


def _read_line() -> str:
    if not (line := sys.stdin.readline()):
        raise InputError("\nNo answer was given.\nType yes or no, or give `fedcore client approve` the job's code.")
    return line


def _has_line() -> bool:
    if sys.platform == "win32":
        import msvcrt

        return msvcrt.kbhit()
    return bool(select.select([sys.stdin], [], [], 0)[0])
