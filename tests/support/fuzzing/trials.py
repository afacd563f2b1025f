"""Runs one input, and tells a clean refusal from a finding."""

import io
import logging
import signal
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from random import Random
from typing import NamedTuple

from fedcore.api.errors import FedcoreError, PluginError
from fedcore.codecs.codec import Malformed
from fedcore.network.frames import BadFrame
from fedcore.storage.registry import Denied
from fedcore.trusted.owner.policy import Refusal

Trial = Callable[[Random, Path], None]

CPU_SECONDS = 3.0
"""For one input."""

_ROOT = Path(__file__).parents[3]


class Finding(NamedTuple):
    kind: str
    """The same for inputs that fail in the same way, in the same place."""
    detail: str


class Hang(BaseException):
    """Not an `Exception`, which a reader might catch and call damage."""


def attempt(trial: Trial, seed: str, folder: Path, seconds: float = CPU_SECONDS) -> bool | Finding:
    """Whether the input was accepted, or else what went wrong."""
    with warnings.catch_warnings(record=True) as warned, silence():
        warnings.simplefilter("always")
        try:
            with _limited(seconds):
                trial(Random(seed), folder)
            accepted = True
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # A panic in a library's Rust is no `Exception`.
            if fault := _fault(error):
                return _finding(fault)
            accepted = False
    for each in warned:
        return Finding(f"{each.category.__name__} in {Path(each.filename).name}", str(each.message))
    return accepted


@contextmanager
def silence() -> Iterator[None]:
    logging.disable()
    try:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(logging.NOTSET)


@contextmanager
def _limited(seconds: float) -> Iterator[None]:
    def interrupt(*_: object) -> None:
        raise Hang

    before = signal.signal(signal.SIGPROF, interrupt)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)


def _fault(error: BaseException) -> BaseException | None:
    if isinstance(error, PluginError) and error.__cause__:
        return error.__cause__  # The plugins are ours, so a crash in one is no refusal.
    if isinstance(error.__context__, MemoryError):
        return error.__context__
    return None if isinstance(error, FedcoreError | Malformed | BadFrame | Refusal | Denied) else error


def _finding(error: BaseException) -> Finding:
    frames = traceback.extract_tb(error.__traceback__)
    ours = [frame for frame in frames if frame.filename.startswith((str(_ROOT / "fedcore"), str(_ROOT / "clients")))]
    last = (ours or frames)[-1]
    kind = f"{type(error).__name__} in {Path(last.filename).name}, {last.name}"
    return Finding(kind, "".join(traceback.format_exception(error)))
