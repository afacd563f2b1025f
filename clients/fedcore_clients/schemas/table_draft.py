"""Drafts a table's schema. The draft names columns, and never quotes a cell."""

from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from fedcore.api import InputError, Options
from fedcore_clients.drafting.patients import find_patient
from fedcore_clients.drafting.profile import Profile, profile
from fedcore_clients.schemas.table import SchemaColumn
from fedcore_clients.schemas.table_columns import kind_for_jobs, order_of_dates, reason_to_leave_out
from fedcore_clients.tables import Table, Value, Vocabulary, quote
from fedcore_clients.tables.files import contents
from fedcore_clients.tables.layout import find_decimal, settle
from fedcore_clients.tables.numerals import parse
from fedcore_clients.tables.options import Layout
from fedcore_clients.tables.sidecar import Sidecar, path_beside, read_sidecar
from fedcore_clients.tables.spelling import count_of, key, listing
from fedcore_clients.tables.table import Request
from fedcore_clients.toml_lines import pair

_REMARKS = {
    "header": "the line that names the columns",
    "decimal": "settles numbers such as 1,234 and 1.234",
    "dates": "the order of day and month in dates such as 01/02/2020",
    "footer": 'under DP, a row that opens with a word such as "Total" is left out',
    "width": "rows may have this many cells too",
}


class _Given(Options):
    """What the owner has said so far."""

    patient: str | Literal[False] | None = None
    missing: tuple[Value, ...] = ()
    reading: Layout = Layout()
    columns: dict[str, SchemaColumn] = Field({})


def draft(path: Path, keys: Mapping[str, Any]) -> tuple[str, list[str]]:
    given, notes = _with_sidecar(_Given.model_validate(keys), path)
    layout, table = settle(contents(path), Request(path, ()), given.reading)
    table.findings.raise_problems()
    if given.reading.header is None and layout.header:
        _refuse_cells_as_names(table, layout.header)
    notes += table.findings.notes
    if shared := table.findings.shared_names:
        notes.append(f"Left out {listing(shared)}: several columns have each of these names. Rename them to use them.")
    table = _translate(table, given)
    patient = find_patient(table) if given.patient is None else given.patient and _find(given.patient, table)
    owners = profile(patient, table.columns[patient], (), None) if patient else None
    columns: dict[str, dict[str, Any]] = {}
    left_out: dict[str, str] = {}
    for name, cells in table.columns.items():
        entry = given.columns[name].model_dump(exclude_defaults=True) if name in given.columns else {}
        if name == patient:
            columns |= {name: entry} if entry else {}
            continue
        column = profile(name, cells, (), owners.rows if owners else None)
        columns[name] = {"kind": kind_for_jobs(column, cells)} | entry
        if name not in given.columns and (reason := reason_to_leave_out(column)):
            left_out[name] = reason
    numbers = [name for name, entry in columns.items() if entry.get("kind") == "number" and name not in left_out]
    dates = [table.columns[name] for name, entry in columns.items() if entry.get("kind") == "date"]
    layout = layout.model_copy(
        update={
            "decimal": layout.decimal or find_decimal(table, numbers),
            "dates": layout.dates or order_of_dates(dates),
        }
    )
    table.findings.raise_problems()
    notes.append(_about_patients(owners, len(table)))
    if left_out:
        notes.append(f"No job can use {listing(left_out)}. The schema says why, and how to offer one.")
    if idle := [name for name in given.columns if name not in table.columns]:
        notes.append(f"The table has no column for {listing(idle)}.")
    return _text(patient or False, given, layout, columns, left_out), notes


def _with_sidecar(given: _Given, path: Path) -> tuple[_Given, list[str]]:
    """The sidecar wins, since a client refuses one that says what its schema does not."""
    if (sidecar := read_sidecar(path)) is None:
        return given, []
    stated = sidecar.reading.model_dump(exclude_none=True)
    columns = dict(given.columns)
    for name, entry in sidecar.columns.items():
        columns[name] = columns.get(name, SchemaColumn()).model_copy(update=entry.model_dump(exclude_defaults=True))
    merged = {
        "missing": tuple(dict.fromkeys((*sidecar.missing, *given.missing))),
        "reading": given.reading.model_copy(update=stated),
        "columns": columns,
    }
    note = f"Copied {path_beside(path).name} into the schema, which the client follows from now on."
    if overruled := [
        f"reading.{name}" for name, value in stated.items() if getattr(given.reading, name) not in (None, value)
    ]:
        note += f" Its {' and '.join(overruled)} won over what you gave; change it there."
    return given.model_copy(update=merged), [note]


def _translate(table: Table, given: _Given) -> Table:
    """In the names and codes that jobs will see."""
    found, vocabulary = list(table.columns), Vocabulary(table.columns)
    places = {name: vocabulary.find(entry.name or name) for name, entry in given.columns.items()}
    named = {name: place for name, place in places.items() if place is not None}
    entries = {name: given.columns[name].model_copy(update={"name": found[place]}) for name, place in named.items()}
    taken, claimed = set(map(key, given.columns)), set(named.values())
    others = {name: place for place, name in enumerate(found) if place not in claimed and key(name) not in taken}
    order = named | others
    sidecar = Sidecar.model_construct(missing=given.missing, reading=given.reading, columns={**entries})
    return sidecar.translate(table, sorted(order, key=order.__getitem__), False, "the schema")


def _find(patient: str, table: Table) -> str:
    """As the schema spells it, so that the unit of privacy has one name however it was typed."""
    names = list(table.columns)
    for spellings in (names, [table.findings.own_names.get(name, name) for name in names]):
        if (index := Vocabulary(spellings).find(patient)) is not None:
            return names[index]
    raise InputError(
        f"{table.findings.source}: there is no column {quote(patient)}.\nGive --patient one of {listing(names, 200)}."
    )


def _refuse_cells_as_names(table: Table, line: int) -> None:
    """With no header, a patient's row would be written into the schema."""
    alike = []
    for name, cells in table.columns.items():
        texts = [text for _, text in islice(cells.used(), 100) if text.strip()]
        if texts and 2 * sum(parse(text) is not None for text in texts) > len(texts):
            alike.append(parse(name) is not None)
        elif key(name) in map(key, texts):
            alike.append(True)
    if 2 * sum(alike) > len(alike):
        raise InputError(
            f"{table.findings.place(line)}: this row looks like data, so no row seems to name the columns.\n"
            f"Add a first row that does. If this is the one, set app.reading.header = {line}."
        )


def _about_patients(owners: Profile | None, rows: int) -> str:
    if owners is None:
        return "Each row is taken to be one patient. If a patient can have several, name their column with --patient."
    unnamed = f" Under DP, the {count_of(rows - owners.filled, 'row')} with none will be left out." * (
        owners.filled < rows
    )
    return f"{quote(owners.name)} names the patients: {len(owners.keys):,} in {count_of(rows, 'row')}.{unnamed}"


def _text(
    patient: str | bool,
    given: _Given,
    layout: Layout,
    columns: Mapping[str, Mapping[str, Any]],
    left_out: Mapping[str, str],
) -> str:
    lines = [
        "# The column that says whose each row is, or false if each row is one patient. ε protects one of these.",
        pair("patient", patient),
        "# Marks for a missing value, beyond the usual ones such as NA.",
        pair("missing", given.missing),
        "",
        "[reading]",
    ]
    for name, value in layout.model_dump(exclude_defaults=True).items():
        lines.append(pair(name, value) + (f"  # {_REMARKS[name]}" if name in _REMARKS else ""))
    lines += [
        "",
        "# A job may use these columns and no others. Delete a line to withhold one. If jobs name or code one",
        '# otherwise, write: sex = { kind = "category", name = "NAME IN THE TABLE", codes = { CODE = "VALUE" } }',
        "[columns]",
        *(pair(name, entry) for name, entry in columns.items() if name not in left_out),
    ]
    if left_out:
        lines += ["", "# Left out. To offer one, remove the # at the start of its line."]
        lines += [f"# {pair(name, columns[name])}  # {reason}" for name, reason in left_out.items()]
    return "\n".join(lines) + "\n"
