"""Puts reports on disk."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from fedcore.api.errors import FedcoreError, InputError
from fedcore.disk.files import replace_file
from fedcore.disk.homes import SUMMARY
from fedcore.report.records import RunRecord, read_run
from fedcore.storage.runs import REPORT

log = logging.getLogger("fedcore")

_MARK = b'<meta name="generator" content="fedcore">'


def write_report(run: Path, out: Path | None = None) -> Path:
    """Writes a run's report, into its folder unless `out` names a file, and returns the path."""
    from fedcore.report.pages import run_page

    if out:
        _require_replaceable(out)
    return _save(out or run / REPORT, run_page(_read(run)))


def write_comparison(runs: Sequence[Path], out: Path) -> Path:
    from fedcore.report.pages import comparison_page

    _require_replaceable(out)
    return _save(out, comparison_page([_read(run) for run in runs]))


@contextmanager
def reporting(run: Path | None) -> Iterator[None]:
    """Writes the report however the run inside ends, unless it was refused and left the folder as it was."""
    before = _version(run)
    try:
        yield
    finally:
        if run and _version(run) != before:
            try:
                write_report(run)
            except Exception as error:
                # The run's own outcome, good or bad, matters more than its report.
                problem = str(error) if isinstance(error, FedcoreError) else f"{type(error).__name__}: {error}"
                log.warning("The report was not written: %s\nTry again with `fedcore report %s`.", problem, run)


def _version(run: Path | None) -> tuple[int, int] | None:
    """Changes whenever the summary is replaced."""
    if run:
        with suppress(OSError):
            stat = (run / SUMMARY).stat()
            return stat.st_ino, stat.st_mtime_ns
    return None


def _read(run: Path) -> RunRecord:
    record = read_run(run)
    for gap in record.gaps:
        log.warning("%s: %s", run, gap)
    return record


def _require_replaceable(out: Path) -> None:
    try:
        if not out.parent.is_dir():
            raise InputError(f"{out}: there is no folder {out.parent}.\nMake it, or choose another --out.")
        if out.is_file():
            with out.open("rb") as file:
                if _MARK in file.read(1024):
                    return
        if out.exists():
            raise InputError(f"{out}: this exists, and is not a report.\nName a new file with --out.")
    except OSError as error:
        raise InputError(f"{out}: cannot write here ({error.strerror}).\nChoose another --out.") from None


def _save(path: Path, page: str) -> Path:
    replace_file(path, page.encode(errors="backslashreplace"))
    return path
