"""Tables, with every cell already written as text."""

from collections.abc import Sequence
from dataclasses import dataclass

from fedcore.report.notation import number
from fedcore.report.records import Table


@dataclass(frozen=True)
class Grid:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    numeric: Sequence[bool]
    note: str = ""


def grid(
    title: str, columns: Sequence[str], rows: Sequence[Sequence[str]], words: Sequence[int] = (0,), note: str = ""
) -> Grid:
    """`words` are the columns that hold no numbers. A column with nothing in it is dropped."""
    kept = [place for place in range(len(columns)) if not rows or any(row[place] for row in rows)]
    cells = [[row[place] for place in kept] for row in rows]
    return Grid(title, [columns[place] for place in kept], cells, [place not in words for place in kept], note)


def exhibit_grid(table: Table) -> Grid:
    rows = [[cell if isinstance(cell, str) else number(cell) for cell in row] for row in table.rows]
    numeric = [any(isinstance(row[place], int | float) for row in table.rows) for place in range(len(table.columns))]
    return Grid(table.title, table.columns, rows, numeric, table.note)
