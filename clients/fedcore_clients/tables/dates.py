"""Dates as days of the calendar. Each cell is read alone, and a time of day is ignored."""

import re
from datetime import date

from fedcore_clients.tables.spelling import tidy

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_TIME = r"(?:[ t:]\d\d?:\d\d[\d:.,+\- ]{0,24}(?:z|utc|[ap]m)?)?"
_YEAR_FIRST, _PACKED, _NAMED, _YEAR_LAST = (
    re.compile(pattern + _TIME, re.ASCII).fullmatch
    for pattern in (
        r"(?P<y>\d{4})([-/.])(?P<m>\d\d?)\2(?P<d>\d\d?)",
        r"(?P<y>(?:18|19|20)\d\d)(?P<m>\d\d)(?P<d>\d\d)",
        rf"(?P<d>\d\d?)[- ]?(?P<m>{'|'.join(_MONTHS)})[a-z]{{0,6}}[- ]?(?P<y>\d{{4}})",
        r"(?P<d>\d\d?)([-/.])(?P<m>\d\d?)\2(?P<y>\d{4})",
    )
)
ORDERS = ("dmy", "mdy")


def day_number(text: str, order: str | None = None) -> int | None:
    """With no `order`, even 25/12/2020 is no date: to read only the late days of each month would bias a study."""
    text = tidy(text).casefold()
    if not (found := _YEAR_FIRST(text) or _PACKED(text) or _NAMED(text) or (order and _YEAR_LAST(text))):
        return None
    year, month, day = found.group("y", "m", "d")
    if order == "mdy" and _YEAR_LAST(text):
        month, day = day, month
    try:
        return date(int(year), _MONTHS.index(month) + 1 if month in _MONTHS else int(month), int(day)).toordinal()
    except ValueError:
        return None


def orders_of(text: str) -> list[str]:
    """The orders in which this is a date."""
    return [order for order in ORDERS if day_number(text, order)]
