"""The terminal. Results go to standard output, and everything else to standard error."""

import io
import logging
import re
import sys

from rich.console import Console
from rich.text import Text

INTERRUPTED = 130
"""The exit status after Ctrl-C or SIGTERM."""

out = Console(highlight=False, markup=False, emoji=False)
err = Console(stderr=True, highlight=False, markup=False, emoji=False)


def plain(text: str, style: str = "") -> Text:
    """Text that may quote a user's file, with its control characters made visible."""
    return Text(re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text), style)


def show(text: str, style: str = "") -> None:
    """A result."""
    out.print(plain(text, style), soft_wrap=True)


def say(text: str, style: str = "") -> None:
    """Progress, a warning or an error."""
    err.print(plain(text, style), soft_wrap=True)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(self.format(record), "yellow" if record.levelno >= logging.WARNING else "dim")


def log_to_console() -> None:
    # On Windows, output sent to a file has an encoding with no ε.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")
    log = logging.getLogger("fedcore")
    log.handlers, log.propagate = [_Handler()], False
    log.setLevel(logging.INFO)


def log_with_times() -> None:
    """For commands that run for days."""
    for handler in logging.getLogger("fedcore").handlers:
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
