"""Cells of CSV files that people open in a spreadsheet."""

import re

_HARMLESS = re.compile(r"[+-]?[\d.]+(e[+-]?\d+)?|[+-]+")


def as_text(cell: str) -> str:
    """A spreadsheet would run text that starts like a formula. An apostrophe in front keeps it text."""
    return f"'{cell}" if cell.startswith(tuple("=+-@\t\r")) and not _HARMLESS.fullmatch(cell) else cell
