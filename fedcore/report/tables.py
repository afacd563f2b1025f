"""Tables, with every cell already written as text."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from fedcore.report.formats import Table
from fedcore.report.notation import number, without_padding


@dataclass(frozen=True)
class TextTable:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    numeric: Sequence[bool]
    note: str = ""

    @property
    def slim(self) -> bool:
        """Whether the page's full width would put a number too far from its name."""
        return len(self.columns) <= 4 and all(sum(map(len, row)) < 70 for row in [self.columns, *self.rows])


def text_table(
    title: str, columns: Sequence[str], rows: Sequence[Sequence[str]], words: Sequence[int] = (0,), note: str = ""
) -> TextTable:
    """`words` are the columns that hold no numbers. A column with nothing in it is dropped."""
    kept = [place for place in range(len(columns)) if not rows or any(row[place] for row in rows)]
    cells = [[row[place] for place in kept] for row in rows]
    return TextTable(title, [columns[place] for place in kept], cells, [place not in words for place in kept], note)


def with_purposes(table: TextTable | None, purposes: Mapping[str, str]) -> TextTable | None:
    """Says what each row's query is for. Its name stays beneath, since a client's ledger goes by that."""
    if table is None:
        return None
    rows = [[f"sums that {purposes[name]}\n{name}" if name in purposes else name, *rest] for name, *rest in table.rows]
    return replace(table, rows=rows)


def exhibit_grid(table: Table) -> TextTable:
    columns = [[row[place] for row in table.rows] for place in range(len(table.columns))]
    numeric = [_holds_figures(column, may_be_text=place > 1) for place, column in enumerate(columns)]
    cells = [list(map(_written, row, table.columns)) for row in table.rows]
    return TextTable(table.title, table.columns, cells, numeric, table.note)


def _holds_figures(column: Sequence[str | float | None], may_be_text: bool) -> bool:
    """A table's first columns name its rows, even with decimals."""
    return any(
        isinstance(cell, int | float) or bool(may_be_text and cell and re.fullmatch(r"\d+\.\d+", cell))
        for cell in column
    )


def _written(cell: str | int | float | None, column: str) -> str:
    if not isinstance(cell, float):
        return cell if isinstance(cell, str) else number(cell)
    return number(cell, 1) if column.endswith("%") else without_padding(number(cell), cell)
