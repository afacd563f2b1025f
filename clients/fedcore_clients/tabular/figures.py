"""Table 1's figures as text, and the table that holds them."""

import math
from collections.abc import Sequence

from fedcore.api import Table
from fedcore_clients.scores.suppression import HIDDEN
from fedcore_clients.tabular.groups import ALL, Groups

Row = list[str | float | None]

ROWS, MISSING, MEAN, MEDIAN = "Rows", "(missing)", "mean (SD)", "median (Q1 to Q3)"
_TITLE, _FILE, _FIRST = "Table 1", "table1.csv", ("Characteristic", "Level")


def place_of(value: float) -> int:
    """The power of ten of its first digit."""
    return math.floor(math.log10(abs(value))) if value else 0


def written(value: float, place: int, padded: bool = True) -> str:
    """Rounded to that power of ten."""
    text = f"{round(value, -place) + 0.0:.{max(-place, 0)}f}"
    text = text if padded or place >= 0 else text.rstrip("0").rstrip(".")
    # A spreadsheet takes a leading hyphen for a formula.
    return text.replace("-", "\N{MINUS SIGN}")


def percent(count: float, total: float) -> float | None:
    return round(100 * count / total, 1) if total else None


def counted(count: float, total: float, decimals: int = 1) -> str:
    return f"{count:,.0f} ({100 * count / total:.{decimals}f}%)" if total else "0"


def journal_table(groups: Groups, rows: Sequence[Row], notes: Sequence[str], clamp: bool) -> Table:
    """A row may end with its standardised difference."""
    columns = [*_FIRST, *groups.headings, *["SMD"] * (len(groups.names) > 1)]
    outside = "is kept, unless it is far outside or a code such as -999"
    general = [
        "Counts are n (%), of all of a group's rows. Test rows are included, and rows with no outcome are not.",
        f"A number outside its declared range {'counts as the nearer end' if clamp else outside}.",
        groups.note,
    ]
    if "SMD" in columns[-1:]:
        pairs = ", averaged over the pairs of groups" * (len(groups.names) > 2)
        general.append(f"SMD is the standardised mean difference among values that are not missing{pairs}.")
    cells = [[*row, *[None] * len(columns)][: len(columns)] for row in rows]
    note = " ".join(filter(None, [*general, *notes]))
    return Table(title=groups.title(_TITLE), columns=columns, rows=cells, note=note, file=_FILE)


def withheld(reason: str) -> Table:
    note = f"{reason}, so nothing is shown."
    return Table(title=_TITLE, columns=[*_FIRST, ALL], rows=[[ROWS, "n", HIDDEN]], note=note, file=_FILE)
