"""Decides which of a table's columns a drafted schema offers, and the kind of each."""

import re
from collections.abc import Iterable

import numpy as np

from fedcore_clients.drafting import names
from fedcore_clients.drafting.profile import Kind, Profile, kind_of
from fedcore_clients.tables.dates import orders_of
from fedcore_clients.tables.numerals import parse
from fedcore_clients.tables.table import Cells

_IDENTIFIER, _CONTACT = "it looks like an identifier", "it looks like a name or contact details"
_DATES, _TEXT = "it holds dates or times", "it is free text"
_ADDRESS = re.compile(r"\S+@\S+\.\w+|(\+\d|\(?0)[\d ()./-]{7,}\d|\d{3}-\d{2,3}-\d{4}|\(\d{3}\) ?\d{3}-\d{4}")
_FEW_VALUES, _MOST_CODES, _MOST_VALUES = 12, 30, 100
_WORDS_IN_A_NAME, _WORDS_IN_A_SENTENCE, _LONGEST_VALUE = 3, 5, 60


def reason_to_leave_out(column: Profile) -> str | None:
    """A job must fit every site, so a column stays even if here it is empty or constant, or its values are rare."""
    if column.is_no_yes:
        return None
    name, distinct, kind = column.name, len(column.keys), kind_of(column)
    # Among many patients, a value that most do not share with anyone tells them apart.
    unshared = np.count_nonzero(column.people == 1)
    own = 2 * unshared > len(np.unique(column.patients[column.rows >= 0]))
    elsewhere = names.names_something_else(name)
    if names.names_a_site(name):
        return _IDENTIFIER if own and distinct > _FEW_VALUES else None
    if names.names_a_date(name) or kind is Kind.DATE:
        return _DATES
    addresses = sum(
        not np.isfinite(number) and bool(_ADDRESS.fullmatch(text))
        for text, number in zip(column.spellings, column.numbers, strict=True)
    )
    if 2 * addresses > distinct or (
        names.names_a_contact(name) and not (elsewhere and name.casefold().endswith("name"))
    ):
        return _CONTACT
    if names.names_a_person(name):
        return _IDENTIFIER
    if names.names_a_key(name):
        return _IDENTIFIER if own or (distinct > _MOST_CODES and not elsewhere) else None
    if kind is Kind.IDENTIFIER and not elsewhere:
        return _IDENTIFIER
    if not distinct or column.is_numeric or kind is Kind.WITH_UNITS or not (own or unshared > _FEW_VALUES):
        return None
    words = np.mean([len(text.split()) for text in column.spellings])
    if words >= _WORDS_IN_A_SENTENCE or max(map(len, column.spellings)) > _LONGEST_VALUE:
        return _TEXT
    if distinct <= _FEW_VALUES or elsewhere:
        return None
    if unshared > _MOST_VALUES or (own and words > _WORDS_IN_A_NAME):
        return _TEXT
    return _IDENTIFIER if own and unshared > 0.9 * distinct else None


def kind_for_jobs(column: Profile, cells: Cells) -> str:
    """A number can be read as a category too, so a column is one unless it is plainly text."""
    if names.names_a_date(column.name) or kind_of(column) is Kind.DATE:
        dates = [bool(orders_of(text)) for text in column.spellings]
        if 2 * column.counts[dates].sum() >= column.filled:
            return "date"
    numbers = ~np.isnan(column.numbers) | column.beyond_a_limit()
    mostly = 2 * numbers.sum() >= len(numbers) or 2 * column.counts[numbers].sum() >= column.filled
    coded = bool(cells.stored) and all(map(parse, cells.stored.values()))
    # A server can learn the kind, which must not show that one patient has a word in an otherwise empty column.
    return "number" if mostly or coded or not column.is_shared(~numbers) else "category"


def order_of_dates(columns: Iterable[Cells]) -> str | None:
    """The order of day and month, if some dates show it and none shows the other."""
    shown = {orders[0] for cells in columns for _, text in cells.used() if len(orders := orders_of(text)) == 1}
    return shown.pop() if len(shown) == 1 else None
