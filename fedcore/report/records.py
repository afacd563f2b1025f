"""Reads what a run left in its folder, as plain data. The job's plugins are never looked up."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from fedcore.api import jobfile
from fedcore.api.errors import InputError
from fedcore.disk.homes import JOB, SUMMARY
from fedcore.report.formats import Curve, Exhibit, Exhibits, Round, Summary, Table
from fedcore.results.formats import Estimates, SurvivalCurves
from fedcore.storage import dates
from fedcore.storage.runs import EXHIBITS, FORMAT, METRICS
from fedcore.trusted.protection import Protection

T = TypeVar("T")


@dataclass(frozen=True)
class RunRecord:
    folder: Path
    summary: Summary
    options: dict[str, Any]
    """The job, with dotted keys."""
    history: list[Round]
    exhibits: list[Exhibit]
    gaps: list[str]
    """A sentence for each file that could not be used."""
    is_copy: bool
    """A client's copy of a deployed run: the server's summary, and no record of the rounds."""

    def of_kind(self, kind: type[T]) -> list[T]:
        return [exhibit for exhibit in self.exhibits if isinstance(exhibit, kind)]

    @property
    def curves(self) -> list[Curve]:
        return self.of_kind(Curve)

    @property
    def tables(self) -> list[Table]:
        return self.of_kind(Table)

    @property
    def is_statistical(self) -> bool:
        """Whether the model's estimates or survival curves are what the run was for, more than its scores."""
        return bool(self.of_kind(Estimates) or self.of_kind(SurvivalCurves))

    @property
    def private(self) -> bool:
        """Whether differential privacy holds, which takes more than noise having been added."""
        return self.summary.privacy is not None and self.summary.not_private is None

    @property
    def protection(self) -> Protection:
        summary, couplings = self.summary, (self.is_open, self.is_asynchronous, self.is_block_wise)
        sizes = summary.disclosure.smallest_sum, self.options.get("cohort.colluders")
        return Protection(summary.aggregation == "secure", *sizes, *couplings, summary.guarantee)

    @property
    def has_network(self) -> bool:
        """Whether the model is known to be the client app's network: only then does a job name a strategy."""
        return "strategy.name" in self.options

    @property
    def label(self) -> str | None:
        """The column that the model predicts. An algorithm whose outputs are its own may ignore the app's label."""
        label = self.options.get("app.label")
        return label if isinstance(label, str) and (self.has_network or self.summary.outcome) else None

    @property
    def keeps_layers(self) -> bool:
        """Whether some layers stayed on the clients, so that there is no one whole model."""
        return bool(self.options.get("personal.layers") or self.options.get("personal.batch_norm"))

    @property
    def is_open(self) -> bool:
        return self.options.get("cohort.open") is True

    @property
    def is_asynchronous(self) -> bool:
        return self.options.get("cohort.asynchronous") is True and self.summary.task == "train"

    @property
    def is_block_wise(self) -> bool:
        return self.summary.task == "train" and any(key.partition(".")[0] == "blocks" for key in self.options)

    @property
    def counts_rows(self) -> bool:
        """Where the unit of privacy is a client, each counts as one however many rows it has."""
        return self.summary.privacy is None or self.summary.privacy.unit != "client"


class _Unusable(Exception):
    """What is wrong with a file, as the rest of a sentence that starts with its name."""


def read_run(folder: Path) -> RunRecord:
    """Only the summary is needed. A report goes on without any other file, and says so."""
    summary, gaps = _read_summary(folder), []

    def optional(name: str, read: Callable[[Path], T], empty: T, loss: str, expected: bool = True) -> T:
        if not (expected or (folder / name).exists()):
            return empty
        try:
            return read(folder / name)
        except _Unusable as problem:
            gaps.append(f"{name} {problem}, so the report leaves out {loss}.")
            return empty

    if summary.simulated:
        times = dates.read(folder)._asdict()
        summary = summary.model_copy(update={key: datetime.fromisoformat(time) for key, time in times.items() if time})
    is_copy = not summary.simulated and not (folder / METRICS).exists()
    concluded = summary.status == "completed" and not is_copy
    options: dict[str, Any] = optional(JOB, _read_options, {}, "the job's options")
    history: list[Round] = optional(METRICS, _read_history, [], "the course of the rounds", not is_copy)
    exhibits: list[Exhibit] = optional(EXHIBITS, _read_exhibits, [], "the app's curves and tables", concluded)
    _require_agreement(folder, summary, options)
    return RunRecord(
        folder,
        summary,
        options,
        [line for line in history if line.round <= summary.rounds],
        exhibits,
        gaps,
        is_copy,
    )


def _read_summary(folder: Path) -> Summary:
    try:
        if not (folder / SUMMARY).is_file():
            raise InputError(
                f"{folder}: this is not a run folder, as it has no {SUMMARY}.\n"
                "Give the run's --out folder. A client gets its copy when the run is complete."
            )
        return _parse(_bytes(folder / SUMMARY), Summary)
    except OSError as error:
        raise InputError(f"{folder}: cannot read this folder ({error.strerror}).\nCheck the path.") from None
    except _Unusable as problem:
        cure = "Upgrade fedcore." if "later" in str(problem) else "Restore it, or write it again with --resume."
        raise InputError(f"{folder / SUMMARY}: this file {problem}.\n{cure}") from None


def _require_agreement(folder: Path, summary: Summary, options: dict[str, Any]) -> None:
    """A client's summary is the server's word, and must not claim a protection that the agreed job lacks."""
    if "aggregation.method" not in options:
        return
    agreed = options["aggregation.method"], any(key.startswith("privacy.") for key in options)
    if agreed != (summary.aggregation, summary.privacy is not None):
        raise InputError(
            f"{folder}: {SUMMARY} and {JOB} disagree on how the run was protected.\n"
            "Restore whichever was changed. In a client's copy, ask the coordinator."
        )


def _read_options(path: Path) -> dict[str, Any]:
    _bytes(path)
    try:
        job = jobfile.parse(jobfile.read_text(path), JOB)
    except InputError:
        raise _Unusable("is damaged (it is not valid TOML)") from None
    _require_format(job.pop("format", FORMAT))
    return dict(_flatten(job, ()))


def _flatten(table: dict[str, Any], parents: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    """Stops at the third level, where a column's few settings read best together."""
    for key, value in table.items():
        if isinstance(value, dict) and len(parents) < 2 and (value or (*parents, key) != ("blocks",)):
            yield from _flatten(value, (*parents, key))
        else:
            yield ".".join((*parents, key)), value


def _read_history(path: Path) -> list[Round]:
    lines = []
    # What follows the last line end is empty, or a line that a crash cut off.
    for number, line in enumerate(_bytes(path).split(b"\n")[:-1], 1):
        try:
            lines.append(_parse(line, Round))
        except _Unusable as problem:
            raise _Unusable(f"{problem} at line {number}") from None
    return lines


def _read_exhibits(path: Path) -> list[Exhibit]:
    return _parse(_bytes(path), Exhibits).exhibits


def _bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        raise _Unusable("is missing") from None
    except OSError as error:
        raise _Unusable(f"cannot be read ({error.strerror})") from None


def _parse(text: bytes, kind: type[jobfile.Model]) -> jobfile.Model:
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError):
        raise _Unusable("is damaged (it is not valid JSON)") from None
    _require_format(fields.get("format") if isinstance(fields, dict) else None)
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        key = ".".join(str(part) for part in error.errors()[0]["loc"][:2])
        raise _Unusable(f"is damaged ({key} is missing or malformed)") from None


def _require_format(version: object) -> None:
    if isinstance(version, int) and version > FORMAT:
        raise _Unusable(f"has format {version}, from a later fedcore")
    if version != FORMAT:
        raise _Unusable("is damaged (it names no format)")
