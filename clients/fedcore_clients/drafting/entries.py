"""Decides each column's line of `[app.columns]`."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcore_clients.drafting import names
from fedcore_clients.drafting.profile import RARE, Kind, Profile, kind_of
from fedcore_clients.drafting.ranges import outward, sentinel
from fedcore_clients.tables.spelling import BEYOND_A_LIMIT, NO_YES, key, listing, spell

_REASONS = {
    Kind.EMPTY: "it is empty",
    Kind.CONSTANT: "it has one value only",
    Kind.DATE: "it holds dates or times; an age or a duration made from it can be used",
    Kind.IDENTIFIER: "it looks like an identifier",
    Kind.WITH_UNITS: "its numbers carry units, or signs such as <; make them plain numbers in the table",
    Kind.TEXT: "it is free text",
    Kind.SCATTERED: "its values are too many or too rare to list; group them in the table",
}
_SYNONYMS = (("f", "female", "woman"), ("m", "male", "man"), *NO_YES)


@dataclass
class Entry:
    name: str
    options: dict[str, Any] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)
    left_out: str | None = None
    """The reason, if the job does not use the column."""

    @property
    def is_number(self) -> bool:
        return self.left_out is None and "values" not in self.options


def feature(column: Profile) -> Entry:
    kind = kind_of(column)
    if kind not in (Kind.EMPTY, Kind.CONSTANT) and names.names_a_site(column.name) and not column.is_no_yes:
        return Entry(column.name, left_out="it seems to name the site")
    if kind is Kind.NUMBER:
        return number(column)
    if kind is not Kind.CATEGORY:
        return Entry(column.name, left_out=_REASONS[kind])
    entry = category(column, column.common())
    if column.is_numeric and not np.isnan(column.numbers).any() and column.are_codes(len(column.keys)):
        # A whole run of codes does not say which of them someone has, and loses no rare grade.
        run = range(int(column.numbers.min()), int(column.numbers.max()) + 1)
        if len(run) < 1.5 * len(column.keys):
            entry = Entry(column.name, {"values": list(run)})
    if column.is_numeric and len(entry.options["values"]) > 2:
        entry.remarks.insert(0, "codes? If it is an amount, give min and max")
    return entry


def category(column: Profile, values: list[int]) -> Entry:
    entry = Entry(column.name, {"values": [column.value(index) for index in values]})
    if len(values) < len(column.keys):
        entry.options["others"] = "missing"
        entry.remarks.append(f"values of under {RARE} patients are not listed")
    if alike := synonyms(entry):
        entry.remarks.append(f"if {listing(alike)} mean the same, write one of them throughout the table")
    return entry


def synonyms(entry: Entry) -> list[str]:
    """The first few listed values that seem to be one, such as F and Female."""
    values = [spell(value) for value in entry.options.get("values", ())]
    groups = ([value for value in values if key(value) in words] for words in _SYNONYMS)
    return next((group for group in groups if len(group) > 1), [])


def number(column: Profile) -> Entry:
    """Its range is added by `bound`, once all the number columns have been read together."""
    if not np.isnan(column.numbers).any():
        return Entry(column.name)
    remark = "some cells hold text; `fedcore check` shows the first"
    if is_censored(column):
        remark = "results with < or > are read as missing, which hides the extremes; write numbers in their place"
    return Entry(column.name, {"others": "missing"}, [remark])


def is_censored(column: Profile) -> bool:
    return any(map(BEYOND_A_LIMIT.match, column.spellings))


def bound(entry: Entry, values: NDArray[np.float64]) -> None:
    numbers = values[~np.isnan(values)]
    if len(numbers) and not entry.options.keys() & {"min", "max"}:
        low, high = outward(numbers)
        entry.options = {"min": low, "max": high} | entry.options
        if (mark := sentinel(numbers)) is not None:
            entry.remarks.append(f'if {mark} means "unknown", add missing = [{mark}] and narrow the range')
