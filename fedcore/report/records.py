"""Reads what a run left in its folder, as plain data. The job's plugins are never looked up."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, Field, ValidationError, model_validator

from fedcore.api import jobfile
from fedcore.api.errors import InputError
from fedcore.storage.runs import EXHIBITS, FORMAT, JOB, METRICS, SUMMARY

T = TypeVar("T")
Scores = dict[str, float]
Count = Annotated[int, Field(ge=0, lt=2**63)]


class Spent(BaseModel):
    unit: str
    noise: str
    epsilon: float = Field(ge=0)
    delta: float = Field(ge=0)

    @property
    def protected(self) -> str:
        return "client's whole data" if self.unit == "client" else self.unit


class Traffic(BaseModel):
    bytes_up: Count
    bytes_down: Count


class Disclosure(BaseModel):
    columns: list[str] = []
    more_columns: Count = 0
    leaves: list[str] = []
    smallest_sum: Count | None = None
    shares: dict[str, float] = {}


class Baselines(BaseModel):
    federated: Scores = {}
    federated_without_dp: Scores = {}
    pooled: Scores = {}
    alone: Scores = {}
    alone_by_client: dict[str, Scores] = {}


class Partition(BaseModel):
    labels: list[str] = Field(min_length=1)
    more_labels: Count
    counts: list[list[Count]] = Field(min_length=1)
    rows: list[Count]
    fewest_rows: Count
    most_rows: Count
    commonest_share: float
    commonest_share_pooled: float

    @model_validator(mode="after")
    def _line_up(self) -> Self:
        for counts, rows in zip(self.counts, self.rows, strict=True):
            if len(counts) != len(self.labels) or sum(counts) > rows:
                raise ValueError("the counts do not match the labels and rows")
        return self


class Summary(BaseModel):
    name: str
    task: Literal["train", "stats", "evaluate"] = "train"
    status: Literal["running", "completed", "interrupted", "failed"]
    rounds: Count
    skipped_rounds: Count = 0
    budget_ran_out: bool = False
    stopped_early: bool = False
    kept_round: Count | None = None
    clients: Count
    aggregation: str
    metrics: Scores = {}
    metrics_noise: Scores = {}
    intervals: dict[str, tuple[float, float]] = {}
    test_rows: Count = 0
    test_clients: Count = 0
    privacy: Spent | None
    disclosure: Disclosure = Disclosure()
    traffic: Traffic
    simulated: bool = False
    not_private: str | None = None
    baselines: Baselines | None = None
    faulty_clients: list[str] = []
    partition: Partition | None = None
    error: str | None = None
    run: str | None = None
    roster: str | None = None
    refused: dict[str, str] = {}


class Round(BaseModel):
    round: Count
    status: str
    retries: Count = 0
    clients: Count = 0
    left_out: dict[str, str] = {}
    saturated: Count = 0
    train_loss: float | None = None
    measures: Scores = {}
    metrics: Scores = {}
    test_clients: Count = 0
    epsilon: float | None = None


class Curve(BaseModel):
    kind: Literal["curve"]
    title: str
    x_label: str
    y_label: str
    x: list[float]
    y: list[float]
    diagonal: bool = False
    note: str = ""

    @model_validator(mode="after")
    def _pair_up(self) -> Self:
        if len(self.x) != len(self.y):
            raise ValueError("x and y differ in length")
        return self


class Table(BaseModel):
    kind: Literal["table"]
    title: str
    columns: list[str]
    rows: list[list[str | int | float | None]]
    note: str = ""

    @model_validator(mode="after")
    def _line_up(self) -> Self:
        if any(len(row) != len(self.columns) for row in self.rows):
            raise ValueError("a row does not match the columns")
        return self


class _Exhibits(BaseModel):
    exhibits: list[Annotated[Curve | Table, Field(discriminator="kind")]]


@dataclass(frozen=True)
class RunRecord:
    folder: Path
    summary: Summary
    options: dict[str, Any]
    """The job, with dotted keys."""
    history: list[Round]
    curves: list[Curve]
    tables: list[Table]
    gaps: list[str]
    """A sentence for each file that could not be used."""
    is_copy: bool
    """A client's copy of a deployed run: the server's summary, and no record of the rounds."""

    @property
    def private(self) -> bool:
        """Whether differential privacy holds, which takes more than noise having been added."""
        return self.summary.privacy is not None and self.summary.not_private is None

    @property
    def keeps_layers(self) -> bool:
        """Whether some layers stayed on the clients, so that there is no one whole model."""
        return bool(self.options.get("personal.layers") or self.options.get("personal.batch_norm"))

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

    is_copy = not summary.simulated and not (folder / METRICS).exists()
    concluded = summary.status == "completed" and not is_copy
    options: dict[str, Any] = optional(JOB, _read_options, {}, "the job's options")
    history: list[Round] = optional(METRICS, _read_history, [], "the course of the rounds", not is_copy)
    exhibits: list[Curve | Table] = optional(EXHIBITS, _read_exhibits, [], "the app's curves and tables", concluded)
    _require_agreement(folder, summary, options)
    return RunRecord(
        folder,
        summary,
        options,
        [line for line in history if line.round <= summary.rounds],
        [exhibit for exhibit in exhibits if isinstance(exhibit, Curve)],
        [exhibit for exhibit in exhibits if isinstance(exhibit, Table)],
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
        if isinstance(value, dict) and len(parents) < 2:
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


def _read_exhibits(path: Path) -> list[Curve | Table]:
    return _parse(_bytes(path), _Exhibits).exhibits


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
