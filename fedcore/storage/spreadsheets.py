"""CSV files that people open in a spreadsheet: their cells, and those that a run's exhibits are written to."""

import codecs
import csv
import io
import re
from collections.abc import Iterable, Sequence
from typing import Any

from fedcore.api.exhibits import TABLE_FILES
from fedcore.results.formats import Estimates, SurvivalCurves

ESTIMATES, CURVES = "estimates.csv", "curves.csv"
_COLUMNS = {
    ESTIMATES: ("term", "estimate", "std_error", "conf_low", "conf_high", "p_value"),
    CURVES: ("group", "time", "survival", "conf_low", "conf_high"),
}
FILES = (*_COLUMNS, *TABLE_FILES)

_HARMLESS = re.compile(r"[+-]?[\d.]+(e[+-]?\d+)?|[+-]+")


def as_text(cell: str) -> str:
    """A spreadsheet would run text that starts like a formula. An apostrophe in front keeps it text."""
    return f"'{cell}" if cell.startswith(tuple("=+-@\t\r")) and not _HARMLESS.fullmatch(cell) else cell


def of_exhibits(exhibits: Iterable[dict[str, Any]]) -> dict[str, bytes]:
    """Each file's contents, by its name. Exhibits of one kind follow each other in one file."""
    rows: dict[str, list[Sequence[object]]] = {}
    tables = {}
    for exhibit in exhibits:
        if exhibit["kind"] == "table" and exhibit.get("file") in TABLE_FILES:
            # A table is for people, and with the mark a spreadsheet reads it as UTF-8.
            tables[exhibit["file"]] = codecs.BOM_UTF8 + _as_csv([exhibit["columns"], *exhibit["rows"]])
        elif exhibit["kind"] == "estimates":
            for row in Estimates.model_validate(exhibit).rows:
                rows.setdefault(ESTIMATES, []).append([getattr(row, column) for column in _COLUMNS[ESTIMATES]])
        elif exhibit["kind"] == "survival":
            for group in SurvivalCurves.model_validate(exhibit).groups:
                points = zip(group.times, group.survival, group.low, group.high, strict=True)
                rows.setdefault(CURVES, []).extend((group.name, *point) for point in points)
    return tables | {name: _as_csv([_COLUMNS[name], *body]) for name, body in rows.items()}


def _as_csv(rows: Iterable[Sequence[object]]) -> bytes:
    """With no byte-order mark, which a program would read as part of the first column's name."""
    text = io.StringIO()
    csv.writer(text).writerows([as_text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    return text.getvalue().encode(errors="backslashreplace")
