"""Finds the column that says whose each row is."""

import re

import numpy as np

from fedcore_clients.drafting import names
from fedcore_clients.drafting.profile import Kind, Profile, kind_of, profile
from fedcore_clients.tables import Table

_FEWEST_NAMED, _FEWEST_UNNAMED = 5, 20
_LONG_CODE = 8


def find_patient(table: Table) -> str | None:
    """The column that names patients, by its name or as an identifier that repeats. `table` has every column."""
    columns = [profile(name, cells, (), None) for name, cells in table.columns.items()]
    found = [
        column
        for column in columns
        if column.filled >= len(table) / 2 and (_is_named(column) or _is_repeating_identifier(column, columns))
    ]
    return max(found, key=_rank).name if found else None


def _rank(column: Profile) -> tuple[int, ...]:
    # Every row has a patient, so an identifier with gaps is more likely a matched case's or a mother's.
    complete = column.filled == len(column.rows)
    # A patient has several stays, and a stay several rows, so the coarsest identifier is the patient's.
    coarseness = -len(column.keys)
    return names.names_a_patient(column.name), complete, column.repeats, names.names_a_person(column.name), coarseness


def _is_named(column: Profile) -> bool:
    """The name is not enough: "patient" may hold in and out, and "study_id" the trial."""
    distinct = len(column.keys)
    if not distinct or not names.names_a_person(column.name) or (column.numbers % 1 > 0).any():
        return False
    if names.names_a_patient(column.name):
        return distinct >= _FEWEST_NAMED or not column.repeats or names.names_a_key(column.name)
    fewest = _FEWEST_NAMED if column.name.casefold() == "id" else _FEWEST_UNNAMED
    return distinct >= fewest or distinct > column.filled / 2


def _is_repeating_identifier(column: Profile, columns: list[Profile]) -> bool:
    distinct = len(column.keys)
    if not column.repeats or distinct < _FEWEST_UNNAMED or names.names_something_else(column.name):
        return False
    if names.names_a_site(column.name):
        # In Britain a "hospital number" is the patient's.
        return names.may_number_patients(column.name) and distinct >= column.filled / 3
    kind = kind_of(column)
    if kind is Kind.DATE or (column.numbers % 1 > 0).any():
        return False
    # Sites and categories are few and large; patients are many, with few rows each.
    if distinct**2 < column.filled:
        return False
    if names.names_a_key(column.name):
        return True
    if column.is_numeric:
        return kind is Kind.IDENTIFIER or (_is_counter(column) and any(_fixes(column, other) for other in columns))
    return kind is not Kind.WITH_UNITS and _are_serial_codes(column.keys)


def _are_serial_codes(codes: list[str]) -> bool:
    """Such as P017 or a UUID. Codes of diagnoses and drugs are short, and their letters vary."""
    if not all(re.fullmatch(r"[\w/-]*\d[\w/-]*", code) for code in codes):
        return False
    return len({re.sub(r"\d", "", code) for code in codes}) == 1 or min(map(len, codes)) >= _LONG_CODE


def _is_counter(column: Profile) -> bool:
    return bool(np.nanmax(column.numbers) - np.nanmin(column.numbers) < 1.2 * len(column.keys))


def _fixes(counter: Profile, other: Profile) -> bool:
    """Whether `other` is a trait, such as sex: the same in each of a value's rows, yet no band of those values."""
    held = (counter.rows >= 0) & (other.rows >= 0)
    pairs = np.unique(np.stack([counter.numbers[counter.rows[held]], other.rows[held]]), axis=1)
    if len(np.unique(pairs[0])) < pairs.shape[1] or held.sum() - pairs.shape[1] < _FEWEST_UNNAMED:
        return False
    return bool(np.count_nonzero(np.diff(pairs[1])) >= len(other.keys) + pairs.shape[1] / 5)
