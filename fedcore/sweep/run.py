"""Checks every run of a sweep, then does those that are left."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from fedcore.api.errors import InputError, RunError
from fedcore.disk.files import PARTIAL, replace_file, writing
from fedcore.disk.locks import LOCK, locked
from fedcore.report.board import charting, require_tensorboard
from fedcore.report.notation import count
from fedcore.simulation.run import run
from fedcore.storage.journal import Progress
from fedcore.storage.runs import CHECKPOINT, REPORT, RunFolder
from fedcore.sweep.grid import Trial, naming
from fedcore.sweep.results import Results, collect
from fedcore.sweep.spending import Account, Charge, cost_of

log = logging.getLogger("fedcore")

ACCOUNT, TABLE = "sweep.json", "results.csv"


class SweepProgress(Progress):
    def runs(self, done: int, total: int, note: str) -> None:
        pass


def run_sweep(trials: Sequence[Trial], out: Path, tensorboard: bool, progress: SweepProgress) -> Results:
    """A run that fails does not stop the others. After Ctrl-C the results cover the runs that ended."""
    if tensorboard:
        require_tensorboard()
    _open_account(out)
    with _each_message_once():
        if fresh := [trial for trial in trials if not _has_begun(out, trial)]:
            log.info("Checking %s before any is trained.", count(len(fresh), "run"))
        for trial in fresh:
            with naming(trial.setting):
                _check(trial)
        with locked(out, "another sweep is running here.\nWait for it, or choose another --out."):
            account = _open_account(out)
            account.save(out / ACCOUNT)
            # Begun runs go first: if the job or the data has changed, that is found before anything new is trained.
            ordered = sorted(trials, key=lambda trial: not _has_begun(out, trial))
            ended: set[str] = set()
            try:
                for trial in ordered:
                    progress.runs(len(ended), len(trials), f"{trial.setting.label}, seed {trial.job.seed}")
                    _perform(trial, out, account, tensorboard, progress)
                    ended.add(trial.folder)
                progress.runs(len(trials), len(trials), "")
            except KeyboardInterrupt:
                _publish(trials, ended, out, account)
                raise
            return _publish(trials, ended, out, account)


class _Checked(Exception):
    """A run has passed every check that comes before its first round."""


class _Hooked(Progress):
    """Calls `start` once a run has passed its checks, before it releases anything."""

    def __init__(self, start: Callable[[], None], inner: Progress) -> None:
        self._start, self._inner = start, inner

    def rounds(self, done: int, total: int, line: dict[str, Any] | None) -> None:
        if line is None:
            self._start()
        self._inner.rounds(done, total, line)


def _check(trial: Trial) -> None:
    def stop() -> None:
        raise _Checked

    with suppress(_Checked):
        run(trial.job, None, False, False, _Hooked(stop, Progress()))


def _perform(trial: Trial, out: Path, account: Account, tensorboard: bool, progress: Progress) -> None:
    folder, begun = out / trial.folder, _has_begun(out, trial)
    if not begun and (deleted := account.find(trial.folder)):
        deleted.run = None
        account.save(out / ACCOUNT)

    def charge() -> None:
        # They would understate what has been spent, if this process were killed.
        for stale in (out / TABLE, out / REPORT):
            with writing(stale):
                stale.unlink(missing_ok=True)
        if account.find(trial.folder) is None:
            account.charges.append(Charge(run=trial.folder, cost=cost_of(trial.job)))
            account.save(out / ACCOUNT)

    try:
        with (
            _muted(begun and RunFolder(folder).is_complete()),
            charting(folder if tensorboard else None, progress) as observer,
        ):
            run(trial.job, folder, False, begun, _Hooked(charge, observer))
    except InputError as error:
        problem = str(error).partition("\n")[0]
        if not (begun and problem.startswith(f"{folder}: ")):
            raise
        # The run's own cure is for `fedcore simulate`.
        cure = "Restore the job, its --set options and the data, or give the sweep another --out."
        raise InputError(f"{problem}\n{cure}") from error
    except RunError as error:
        log.warning("%s failed: %s", folder, error)


def _publish(trials: Sequence[Trial], ended: set[str], out: Path, account: Account) -> Results:
    from fedcore.sweep.page import sweep_page

    results = collect(out, trials, ended, account.sentences())
    replace_file(out / TABLE, results.as_csv().encode(errors="backslashreplace"))
    replace_file(out / REPORT, sweep_page(results).encode(errors="backslashreplace"))
    return results


def _has_begun(out: Path, trial: Trial) -> bool:
    return (out / trial.folder / CHECKPOINT).exists()


def _open_account(out: Path) -> Account:
    """Refuses a folder that is not a sweep's, and changes nothing."""
    try:
        held = {entry.name for entry in out.iterdir()} if out.exists() else set()
    except OSError as error:
        raise InputError(f"{out}: cannot use this as a folder ({error.strerror}).\nChoose another --out.") from None
    if ACCOUNT in held:
        return Account.read(out / ACCOUNT)
    if held - {LOCK, ACCOUNT + PARTIAL}:
        raise InputError(f"{out}: this folder is not empty, and has no {ACCOUNT}.\nChoose a new folder for --out.")
    return Account(format=1, charges=[])


@contextmanager
def _filtered(keep: Callable[[logging.LogRecord], bool]) -> Iterator[None]:
    log.addFilter(keep)
    try:
        yield
    finally:
        log.removeFilter(keep)


def _muted(mute: bool) -> AbstractContextManager[None]:
    return _filtered(lambda record: not mute)


def _each_message_once() -> AbstractContextManager[None]:
    """Every run reads the same data, and has the same things to say about it."""
    said: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        new = record.getMessage() not in said
        said.add(record.getMessage())
        return new

    return _filtered(is_new)
