"""Reads a client's table as examples: an input for each feature, and the objective's targets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import TensorDataset

from fedcore.api import Data
from fedcore_clients.tables import Column, ColumnReader, Findings, Reading, Value, natural_order, read_table
from fedcore_clients.tables.spelling import NO_YES, count_of, key, on_line, tidy
from fedcore_clients.tabular.count import Count
from fedcore_clients.tabular.objective import Objective
from fedcore_clients.tabular.survival import Survival

TIME_CURE = "A time is a plain number, such as the days from entry to the event or the last contact, and never a date."
_STATUS_CURE = (
    "This label has two values. Correct the cell; or, if it is a third outcome, give the value that it counts as "
    'under `codes`; or add it to app.missing if it means "unknown".'
)


@dataclass(frozen=True)
class Loader:
    objective: Objective
    features: Mapping[str, Column]
    patient: str | None
    missing: Sequence[Value]
    reading: Reading
    clamp: bool

    @property
    def names(self) -> list[str]:
        """Every column that training reads."""
        return [*self.objective.outcomes(), *self.features, *filter(None, [self.patient])]

    @property
    def time(self) -> str | None:
        """The column of a survival job's times."""
        return self.objective.time if isinstance(self.objective, Survival) else None

    def load(self, path: Path) -> Data:
        return self._examples(self._labelled(self._open(path)))

    def load_by(self, path: Path, column: str, declared: str) -> dict[str, Data]:
        """`declared` is `column` as the job's own columns spell it."""
        reader = self.read(path, [*self.names, declared], keys=not self.patient)
        names, owners = reader.names(declared)
        if declared in reader.table.columns:
            reader = keep(reader, owners >= 0, f'with no "{column}"')
            owners = owners[owners >= 0]
        labelled = self._labelled(reader)
        whole = self._examples(labelled)
        owners = owners[np.isin(reader.table.lines, labelled.table.lines)]
        ends = np.bincount(owners, minlength=len(names)).cumsum()
        groups = np.split(owners.argsort(kind="stable"), ends)[:-1]
        return {
            name: Data(
                TensorDataset(*whole.examples[torch.from_numpy(rows)]),
                units=None if whole.units is None else [whole.units[row] for row in rows.tolist()],
                keys=None if whole.keys is None else [whole.keys[row] for row in rows.tolist()],
                notes=whole.notes if name == names[0] else (),
            )
            for name, rows in zip(names, groups, strict=True)
        }

    def labels(self, paths: Sequence[Path]) -> list[Value]:
        """The label's distinct values in all these tables, in natural order."""
        found: dict[str, str] = {}
        for path in paths:
            reader = self.read(path, self.names)
            names, _ = reader.names(self.objective.label, self.objective.column.missing)
            if not names:  # Otherwise problems wait for `load`, which lists them with those of the cells.
                reader.table.findings.raise_problems()
            found |= {key(name): name for name in names}
        return [_typed(name) for name in natural_order(found.values())]

    def unlabelled(self, path: Path) -> tuple[Tensor, dict[str, list[str]], list[str]]:
        """Every row's inputs, the patients' column if the table has it, and the notes for the table's owner."""
        optional = [self.patient] if self.patient else []
        reader = self.read(path, list(self.features), optional)
        inputs, table = self._inputs(reader), reader.table
        table.findings.raise_problems()
        # Such a row may be a patient, or a line of dashes. Dropping it would move every later prediction up.
        if len(blank := table.lines[inputs.isnan().all(dim=1).numpy()]):
            table.findings.note(
                f"predicted {count_of(len(blank), 'row')} with no value in any of the model's columns, "
                f"{on_line(len(blank), blank[0])}. Such a prediction is of no use."
            )
        patients = {
            name: list(map(tidy, cells.texts[cells.codes].tolist()))
            for name, cells in table.columns.items()
            if name in optional
        }
        return inputs, patients, table.findings.notes

    def exposures(self, path: Path) -> tuple[NDArray[np.float64], list[str]] | None:
        """For each row of `unlabelled`, in a job that has them: its exposure, unclamped; and notes on those."""
        objective = self.objective
        if not (isinstance(objective, Count) and (name := objective.exposure)):
            return None
        reader = self.read(path, list(self.features), [name])
        findings = reader.table.findings
        if name not in reader.table.columns:
            note = f'{findings.source}: there is no column "{name}", so each prediction is for an exposure of 1.'
            return np.ones(len(reader.table)), [note]
        values = reader.read({name: objective.exposure_column.model_copy(update={"min": None, "max": None})})[name]
        objective.require_usable(reader, name, values)
        findings.raise_problems()
        lines = reader.table.lines[np.isnan(values)]
        return values, [
            f'{findings.source}: predicted only the rate for {count_of(len(lines), "row")} with no "{name}", '
            f"{on_line(len(lines), first)}."
            for first in lines[:1]
        ]

    def _open(self, path: Path) -> ColumnReader:
        return self.read(path, self.names, keys=not self.patient)

    def read(self, path: Path, names: Sequence[str], optional: Sequence[str] = (), keys: bool = False) -> ColumnReader:
        table = read_table(path, names, self.reading, optional=optional, keys=keys)
        return ColumnReader(table, self.missing, self.reading.decimal, self._cures(), self.clamp)

    def values(self, reader: ColumnReader, name: str, column: Column) -> NDArray[np.float64]:
        """Before any clamping, and with nothing added to the table's findings."""
        if column.values is None and self.objective.described().get(name, column).values:
            return reader.quiet().choices(name, NO_YES, column.missing)
        return reader.unclamped(name, column)

    def _cures(self) -> dict[str, str]:
        """Where the usual cure, to declare the cell's value or read it as missing, would not work."""
        cures = (
            {self.time: f'{TIME_CURE} Correct the cell, or add it to app.missing if it means "unknown".'}
            if self.time
            else {}
        )
        if len(self.objective.column.values or ()) == 2:
            cures[self.objective.label] = _STATUS_CURE
        return cures

    def _labelled(self, reader: ColumnReader) -> ColumnReader:
        for name, column in self.objective.outcomes().items():
            reader = keep(reader, reader.present(name, column), f'with no "{name}"')
        return reader

    def _inputs(self, reader: ColumnReader) -> Tensor:
        columns = reader.read(self.features)
        inputs = np.stack(list(columns.values()), axis=1, dtype=np.float32)
        # The test split hashes these bytes, so -0.0 and NaN must each have one pattern.
        inputs += 0.0
        inputs[np.isnan(inputs)] = np.nan
        return torch.from_numpy(inputs)

    def _examples(self, reader: ColumnReader) -> Data:
        table = reader.table
        targets, inputs = self.objective.targets(reader), self._inputs(reader)
        units = self._units(reader)
        if units and self.patient in table.columns and "" in units:
            table.findings.problem(
                f"the patient is not named, in {count_of(units.count(''), 'row')} from here on.",
                "Fill in every one, or a patient's rows cannot be protected together.",
                int(table.lines[units.index("")]),
                self.patient,
            )
        self._finish(table.findings)
        keys = None if table.keys is None else table.keys.astype(">u8").view("V8").tolist()
        return Data(TensorDataset(inputs, targets), units=units, keys=keys, notes=table.findings.notes)

    def _units(self, reader: ColumnReader) -> list[str] | None:
        return reader.identifiers(self.patient) if self.patient else None

    def _finish(self, findings: Findings) -> None:
        findings.raise_problems()


def keep(reader: ColumnReader, rows: np.ndarray, reason: str) -> ColumnReader:
    if rows.all():
        return reader
    lines = reader.table.lines[~rows]
    reader.table.findings.note(f"left out {count_of(len(lines), 'row')} {reason}, {on_line(len(lines), lines[0])}.")
    return replace(reader, table=reader.table.select(rows))


def _typed(name: str) -> Value:
    return int(name) if name.removeprefix("-").isdecimal() and len(name) < 18 else name
