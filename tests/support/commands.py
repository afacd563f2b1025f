"""Runs the fedcore command in this process, which spares the seconds that importing torch takes."""

import functools
import io
import logging
import signal
import sys
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from unittest import mock

import typer

from fedcore.cli.main import main

# Typer would work out every command's options again for each call.
_get_command = functools.cache(typer.main.get_command)


@dataclass(frozen=True)
class Result:
    status: int
    out: str
    err: str


def fedcore(*arguments):
    """An exception that a user would see as a traceback is raised."""
    log, out, err, status = logging.getLogger("fedcore"), io.StringIO(), io.StringIO(), 0
    before = log.handlers, log.propagate, log.level, signal.getsignal(signal.SIGTERM)
    try:
        argv = ["fedcore", *map(str, arguments)]
        with (
            mock.patch.object(sys, "argv", argv),
            mock.patch.object(typer.main, "get_command", _get_command),
            redirect_stdout(out),
            redirect_stderr(err),
        ):
            main()
    except SystemExit as stop:
        status = stop.code
    finally:
        log.handlers, log.propagate, level, handler = before
        log.setLevel(level)
        signal.signal(signal.SIGTERM, handler)
    return Result(status, out.getvalue(), err.getvalue())


def files_under(folder):
    """Every file's bytes, and every folder, to show that nothing has changed."""
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}
