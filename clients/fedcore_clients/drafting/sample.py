"""Reads the rows that a job is drafted from: those that its `where` keeps, with its derived columns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from fedcore.api import InputError
from fedcore_clients.drafting.given import App
from fedcore_clients.drafting.patients import find_patient
from fedcore_clients.expressions.protocol import Protocol
from fedcore_clients.expressions.rows import KEPT, derive, screen
from fedcore_clients.expressions.syntax import ExpressionError
from fedcore_clients.expressions.vetting import vet_filter
from fedcore_clients.tables import Column, ColumnReader, Table, read_table


@dataclass(frozen=True)
class Sample:
    table: Table
    patient: str | None
    """The column that was given, or else one that seems to name patients."""
    behind_outcomes: Sequence[str]
    """The real columns from which the label, the time or the exposure is derived."""


def read_sample(path: Path, app: App, asked: Sequence[str]) -> Sample:
    """`asked` are the columns that the options name."""
    protocol = _protocol(app, asked)
    table = read_table(path, protocol.sources(asked, filtered=True), app.reading, everything=True)
    table.findings.raise_problems()
    # Before the filter, which may hide that an identifier repeats.
    unassigned = {name: cells for name, cells in table.columns.items() if name not in asked}
    patient = app.patient or find_patient(replace(table, columns=unassigned))
    reader = ColumnReader(table, app.missing, app.reading.decimal, dates=app.reading.dates)
    if protocol.criteria:
        kept = screen(protocol, reader) == KEPT
        table.findings.raise_problems()
        if not kept.any():
            vet_filter(protocol, iter([reader]), str(table.findings.source))
        reader = replace(reader, table=table.select(kept))
    table = derive(protocol, reader, asked).table
    table.findings.raise_problems()
    return Sample(table, patient, protocol.sources([name for name in app.outcomes if name in protocol.derived], False))


def _protocol(app: App, asked: Sequence[str]) -> Protocol:
    columns = {name: app.columns.get(name, Column()) for name in asked}
    categories = {name for name, column in columns.items() if column.values} | ({app.label} & app.derive.keys())
    try:
        return Protocol(app.where, app.derive, columns, categories, app.patient)
    except ExpressionError as error:
        raise InputError(f"app.{'.'.join(error.key)}: {error}") from None
