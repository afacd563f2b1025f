"""Reads a sample table, and puts its job together."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from pydantic import ConfigDict, Field, model_validator

from fedcore.api import InputError, Options
from fedcore_clients.drafting import entries, names
from fedcore_clients.drafting.entries import Entry
from fedcore_clients.drafting.label import choose_objective, classes
from fedcore_clients.drafting.leaks import gives_away
from fedcore_clients.drafting.patients import find_patient
from fedcore_clients.drafting.profile import RARE, Profile, profile
from fedcore_clients.drafting.text import job_text
from fedcore_clients.tables import Column, ColumnReader, Reading, Table, Value, Vocabulary, quote, read_table, spell
from fedcore_clients.tables.spelling import count_of, key, listing

_FEWEST_SITES = 3
_PUBLIC = (
    "The draft's ranges and categories were read from real patients, and become public with the job. "
    "Review them before you share it."
)


class _Known(Options):
    """The options that steer a draft. The rest pass through, and are checked with the finished job."""

    model_config = ConfigDict(extra="ignore")

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, given: Any) -> Any:
        return given


class _App(_Known):
    label: str = Field(min_length=1)
    objective: Literal["binary", "multiclass", "regression", "survival"] | None = None
    time: str | None = None
    patient: str | None = None
    missing: tuple[Value, ...] = ()
    columns: dict[str, Column] = Field({})
    reading: Reading = Reading()


class _Simulation(_Known):
    split_by: str | None = None


class _Given(_Known):
    app: _App
    simulation: _Simulation = _Simulation()


def draft_job(path: Path, job: Mapping[str, Any]) -> tuple[str, Sequence[str]]:
    """`job` holds the tables of a job file as far as they are known, and nothing in it is changed."""
    given = _Given.model_validate(job)
    app, site = given.app, given.simulation.split_by
    roles = [name for name in (app.label, app.time, app.patient, site) if name]
    if len(set(map(key, roles))) < len(roles):
        raise InputError("--label, --time, --patient and --split-by cannot share a column.\nGive each its own.")
    if app.objective and (app.objective == "survival") != bool(app.time):
        raise InputError("A survival job, and no other, has a time column.\nGive --time with that --objective only.")
    asked = [*roles, *(name for name in app.columns if Vocabulary(roles).find(name) is None)]
    table = read_table(path, asked, app.reading, [spell(mark) for mark in app.missing], everything=True)
    table.findings.raise_problems()
    reader = ColumnReader(table, app.missing, app.reading.decimal)
    unassigned = {name: cells for name, cells in table.columns.items() if name not in asked}
    patient = app.patient or find_patient(replace(table, columns=unassigned))
    columns = _profiles(table, app, patient)
    if patient and not (app.patient or columns[patient].repeats or columns[patient].filled == len(table)):
        patient = None  # It groups no rows, and loading would refuse its empty cells.

    objective, label = _label(columns[app.label], app, table.findings.place(None, app.label))
    drafted = {name: entries.feature(column) for name, column in columns.items()} | {app.label: label}
    if app.time:
        drafted[app.time] = entries.number(columns[app.time])
        drafted[app.time].remarks.insert(0, "the time to the event or to the end of follow-up")
    for name, reason in ((patient, "it is app.patient"), (site, "it is simulation.split_by")):
        if name:
            drafted[name] = Entry(name, left_out=reason)
    for name in table.findings.shared_names:
        drafted[name] = Entry(name, left_out="several columns have this name; rename all but one")
    for name, options in job["app"].get("columns", {}).items():
        _take_as_given(drafted[asked[Vocabulary(asked).find(name) or 0]], options)
    used = {name: entry for name, entry in drafted.items() if not entry.left_out}
    features = [entry for name, entry in used.items() if name not in (app.label, app.time)]
    if not features:
        reasons = "".join(f"\n  {quote(name)}: {entry.left_out}" for name, entry in drafted.items() if entry.left_out)
        raise InputError(
            f"{table.findings.source}: no column is left to predict from.{reasons}\n"
            "Use a table with numbers or categories beside the label, or declare a column in app.columns."
        )

    values = reader.read({name: Column(**entry.options) for name, entry in used.items()})
    table.findings.raise_problems()
    for name, entry in used.items():
        if entry.is_number:
            entries.bound(entry, values[name])
    if app.time and drafted[app.time].options.get("min", 0) < 0:
        del drafted[app.time].options["min"]  # Loading then names the line of the negative time.
    leaks = [e for e in features if gives_away(values[e.name], e.is_number, values[app.label], label.is_number)]
    for entry in leaks:
        entry.remarks.insert(0, "CHECK: it all but gives away the label; remove it unless it is known beforehand")

    sites = [name for name, column in columns.items() if names.names_a_site(name) and _could_split(column)]
    found = {"name": job["app"].get("name"), "label": app.label, "objective": objective, "patient": patient}
    job = {**job, "app": {option: value for option, value in found.items() if value} | job["app"]}
    text = job_text(job, [label, *(e for e in drafted.values() if e is not label)], next(iter(sites), None))
    notes = [f"The objective is {objective}, from {count_of(len(features), 'column')}."]
    if left_out := [name for name, entry in drafted.items() if entry.left_out and name not in (*roles, patient)]:
        notes.append(f"Left out, with the reasons in the draft: {listing(left_out)}.")
    if leaks:
        notes.append(
            f"These all but give away the label: {listing(entry.name for entry in leaks)}. "
            "Remove any that would not be known when the prediction is made."
        )
    if doubled := [name for name, entry in used.items() if entries.synonyms(entry)]:
        notes.append(f"These seem to have two spellings of one value, which count as two: {listing(doubled)}.")
    if censored := [entry.name for entry in features if entry.is_number and entries.is_censored(columns[entry.name])]:
        notes.append(f"These have results with < or >, which are read as missing: {listing(censored)}.")
    if patient and not app.patient:
        notes.append(
            f"{quote(patient)} is taken to name patients: {len(columns[patient].keys):,} in "
            f"{count_of(len(table), 'row')}. If it does not, change app.patient."
        )
    if label.options.get("values") and (columns[app.label].people < RARE).any() and "others" not in label.options:
        notes.append(f"Fewer than {RARE} patients are in one of the label's classes, and the draft names it.")
    return text, [*notes, _PUBLIC]


def _profiles(table: Table, app: _App, patient: str | None) -> dict[str, Profile]:
    patients = profile(patient, table.columns[patient], (), None).rows if patient else None
    declared, given = Vocabulary(app.columns), list(app.columns.values())
    profiles = {}
    for name, cells in table.columns.items():
        marks = () if (index := declared.find(name)) is None else given[index].missing or ()
        profiles[name] = profile(name, cells, (*app.missing, *marks), patients)
    return profiles


def _label(column: Profile, app: _App, place: str) -> tuple[str, Entry]:
    if len(column.keys) < 2:
        found = "has one value only" if column.keys else "is empty"
        raise InputError(f"{place}: the label {found}, so there is nothing to learn.\nChoose another --label or table.")
    declared = app.columns.get(app.label, Column()).values
    objective: str | None = app.objective or ("survival" if app.time else None)
    if declared:
        return objective or ("binary" if len(declared) == 2 else "multiclass"), Entry(column.name, {}, ["the label"])
    objective = objective or choose_objective(column, place)
    if objective == "regression":
        if not column.is_numeric:
            raise InputError(f'{place}: a "regression" label holds numbers.\nChoose another --label or --objective.')
        entry, remark = entries.number(column), "the label"
    else:
        entry = entries.category(column, classes(column, objective, place))
        remark = {"multiclass": "the label", "survival": "the label; the last value is the event"}.get(
            objective, "the label; the model gives the probability of the last value"
        )
    entry.remarks.insert(0, remark)
    return objective, entry


def _take_as_given(entry: Entry, options: Mapping[str, Any]) -> None:
    if options.keys() & {"min", "max", "values"} or not options:
        entry.options, entry.left_out = dict(options), None
        entry.remarks = [remark for remark in entry.remarks if remark.startswith("the ")]
    else:
        entry.options |= options


def _could_split(column: Profile) -> bool:
    return _FEWEST_SITES <= len(column.keys) <= column.filled / 2
