"""Reads a sample table, and puts its job together."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fedcore.api import InputError
from fedcore_clients.drafting import entries, names, notes
from fedcore_clients.drafting.entries import Entry
from fedcore_clients.drafting.given import App, Given
from fedcore_clients.drafting.label import label_entry
from fedcore_clients.drafting.leaks import gives_away
from fedcore_clients.drafting.profile import Kind, Profile, kind_of, profile
from fedcore_clients.drafting.ranges import Floats
from fedcore_clients.drafting.sample import read_sample
from fedcore_clients.drafting.text import job_text
from fedcore_clients.tables import Column, ColumnReader, Table, Value, Vocabulary, quote, spell
from fedcore_clients.tables.spelling import count_of, key, listing

_FEWEST_SITES = 3


def draft_job(path: Path, job: Mapping[str, Any]) -> tuple[str, Sequence[str]]:
    """`job` holds the tables of a job file as far as they are known, and nothing in it is changed."""
    given = Given.model_validate(job)
    app, site = given.app, given.simulation.split_by
    roles = _roles(app, site)
    asked = [*roles, *(name for name in app.columns if Vocabulary(roles).find(name) is None)]
    sample = read_sample(path, app, asked)
    table, patient = sample.table, sample.patient
    options = {asked[Vocabulary(asked).find(name) or 0]: each for name, each in job["app"].get("columns", {}).items()}
    min_cell = max(given.stats.min_cell, 1)
    columns = _profiles(table, app, options, patient, min_cell)
    labelled = columns[app.label].rows >= 0
    if patient and not app.patient and (unnamed := table.lines[labelled & (columns[patient].rows < 0)]).size:
        _require_one_row_each(columns[patient], table.findings.place(int(unnamed[0]), patient), len(unnamed))
        patient = None

    objective, outcomes = _outcomes(table, app, columns, options.get(app.label, {}).get("values"))
    drafted = outcomes | {name: entries.feature(column) for name, column in columns.items() if name not in outcomes}
    if not labelled.all():
        for name, column in _profiles(table.select(labelled), app, options, patient, min_cell).items():
            if name not in outcomes and not drafted[name].left_out and entries.is_uniform(column):
                drafted[name] = Entry(name, left_out=entries.UNLABELLED)
    reasons: dict[str | None, str] = {
        name: "the outcome is derived from it" for name in sample.behind_outcomes if name not in outcomes
    }
    reasons |= {patient: "it is app.patient", site: "it is simulation.split_by"}
    drafted |= {name: Entry(name, left_out=reason) for name, reason in reasons.items() if name}
    for name in table.findings.shared_names:
        drafted[name] = Entry(name, left_out="several columns have this name; rename all but one")
    if not given.is_sgd:
        for name, entry in drafted.items():
            if name not in outcomes or objective == "multiclass":
                entries.put_commonest_first(entry, columns[name], labelled)
    for name, each in options.items():
        _take_as_given(drafted[name], each)
    values = _add_ranges(table, app, drafted, columns, options)
    features = _features(table, drafted, outcomes)
    label = outcomes[app.label]
    leaks = [e for e in features if gives_away(values[e.name], e.is_number, values[app.label], label.is_number)]
    for entry in leaks:
        entry.remarks.insert(0, "CHECK: it all but gives away the label; remove it unless it is known beforehand")
    _remark_on_outcomes(objective, *outcomes.values())

    sites = [name for name, column in columns.items() if names.names_a_site(name) and _could_split(column)]
    found = {"name": job["app"].get("name"), "label": app.label, "objective": objective}
    found |= {"time": app.time, "exposure": app.exposure, "patient": patient}
    written = {option: value for option, value in found.items() if value} | job["app"]
    written.pop("event", None)
    text = job_text({**job, "app": written}, list(drafted.values()), next(iter(sites), None), features, given.is_sgd)

    said = [f"The objective is {objective}, from {count_of(len(features), 'column')}."]
    if left_out := [name for name, entry in drafted.items() if entry.left_out and name not in (*roles, patient)]:
        said.append(f"Left out, with the reasons in the draft: {listing(left_out)}.")
    if leaks:
        said.append(
            f"These all but give away the label: {listing(entry.name for entry in leaks)}. "
            "Remove any that would not be known when the prediction is made."
        )
    if app.label not in options:
        said += notes.on_classes(label, columns[app.label])
    if patient and not app.patient:
        said.append(notes.on_patients(columns[patient]))
    said += [*notes.on_columns([*outcomes.values(), *features], columns, values), notes.PUBLIC]
    return text, said if "algorithm" in job else [*said, notes.on_regression(objective)]


def _roles(app: App, site: str | None) -> list[str]:
    roles = [name for name in (*app.outcomes, app.patient, site) if name]
    if len(set(map(key, roles))) < len(roles):
        flags = "--label, --time, --exposure, --patient and --split-by"
        raise InputError(f"{flags} cannot share a column.\nGive each its own.")
    if app.exposure and (app.time or app.objective not in (None, "count")):
        raise InputError(
            "Only a count has an exposure.\nLeave out --exposure, or give --objective count and no --time."
        )
    if app.objective and (app.objective == "survival") != bool(app.time):
        raise InputError("A survival job, and no other, has a time column.\nGive --time with that --objective only.")
    return roles


def _require_one_row_each(column: Profile, place: str, gaps: int) -> None:
    """A column with empty cells cannot be `app.patient`, and may be passed over only if it groups no rows."""
    if column.repeats:
        raise InputError(
            f"{place}: this column seems to name patients, but is empty in {count_of(gaps, 'row')} from here on.\n"
            "Fill in every one, or give --patient with the column that does name them, or that numbers the rows."
        )


def _profiles(
    table: Table, app: App, options: Mapping[str, Any], patient: str | None, min_cell: int
) -> dict[str, Profile]:
    patients = profile(patient, table.columns[patient], (), None).rows if patient else None
    return {
        name: profile(name, cells, (*app.missing, *options.get(name, {}).get("missing", ())), patients, min_cell)
        for name, cells in table.columns.items()
    }


def _outcomes(
    table: Table, app: App, columns: Mapping[str, Profile], declared: Sequence[Value] | None
) -> tuple[str, dict[str, Entry]]:
    """The objective, and the lines of the label and of any time or exposure."""
    event = None if app.event is None else spell(app.event)
    wanted = app.objective or ("survival" if app.time else "count" if app.exposure else None)
    objective, label = label_entry(columns[app.label], wanted, event, declared, table.findings.place(None, app.label))
    if app.exposure:
        if not (exposure := columns[app.exposure]).is_numeric or kind_of(exposure) is Kind.DATE:
            raise InputError(
                f"{table.findings.place(None, app.exposure)}: an exposure is an amount, such as the years for which "
                "events were counted.\nGive a column of plain numbers as --exposure."
            )
        return objective, {app.label: label, app.exposure: entries.number(exposure)}
    if not app.time:
        return objective, {app.label: label}
    time = columns[app.time]
    if (dates := kind_of(time) is Kind.DATE) or not time.is_numeric:
        raise InputError(
            f"{table.findings.place(None, app.time)}: it holds {'dates' if dates else 'text'}, where a length of time "
            "is wanted.\nAdd a column of plain numbers, such as the days from entry to the event or to the last "
            "contact, and give that as --time."
        )
    return objective, {app.label: label, app.time: entries.number(time)}


def _take_as_given(entry: Entry, options: Mapping[str, Any]) -> None:
    if options.keys() & {"min", "max", "values"} or not options:
        entry.options, entry.left_out, entry.remarks = dict(options), None, []
    else:
        marks = [*entry.options.get("missing", ()), *options.get("missing", ())]
        entry.options |= {**options, "missing": marks} if marks else options


def _add_ranges(
    table: Table, app: App, drafted: Mapping[str, Entry], columns: Mapping[str, Profile], options: Mapping[str, Any]
) -> dict[str, Floats]:
    """Returns each used column as it is read. A range needs that, since a decimal mark is told from all of them."""
    used = {name: entry for name, entry in drafted.items() if not entry.left_out}
    reader = ColumnReader(table, app.missing, app.reading.decimal)
    values = reader.read({name: Column(**entry.options) for name, entry in used.items()})
    table.findings.raise_problems()
    for name, entry in used.items():
        if not entry.is_number or entry.options.keys() & {"min", "max"}:
            continue
        if not entries.bound(entry, columns[name], values[name]) and name not in (*app.outcomes, *options):
            entry.left_out = entries.TOO_FEW
        if name in (app.time, app.exposure):
            entry.options.pop("min", None)  # An early event would be moved to it, and a negative time go unnoticed.
    return values


def _features(table: Table, drafted: Mapping[str, Entry], outcomes: Mapping[str, Entry]) -> list[Entry]:
    if features := [entry for name, entry in drafted.items() if not entry.left_out and name not in outcomes]:
        return features
    reasons = "".join(f"\n  {quote(name)}: {entry.left_out}" for name, entry in drafted.items() if entry.left_out)
    raise InputError(
        f"{table.findings.source}: no column is left to predict from.{reasons}\n"
        "Use a table with numbers or categories beside the label, or declare a column in app.columns."
    )


def _remark_on_outcomes(objective: str, label: Entry, other: Entry | None = None) -> None:
    event = quote(spell(label.options.get("values", [1])[-1]))
    remarks = {
        "binary": f"the label; the model gives the probability of the last value, {event}",
        "survival": f"the label; the last value, {event}, is the event",
    }
    label.remarks.insert(0, remarks.get(objective, "the label"))
    if other:
        is_time = objective == "survival"
        other.remarks.insert(0, "the time to the event or to the end of follow-up" if is_time else "the exposure")


def _could_split(column: Profile) -> bool:
    return _FEWEST_SITES <= len(column.keys) <= column.filled / 2
