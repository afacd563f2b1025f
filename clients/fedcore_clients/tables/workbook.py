"""Excel workbooks."""

import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from itertools import islice
from typing import Any

import openpyxl
from openpyxl.utils import range_boundaries

from fedcore.api import InputError
from fedcore_clients.tables.header import SEARCHED_ROWS, Header, Row, find_header
from fedcore_clients.tables.limits import check_bytes, check_shape
from fedcore_clients.tables.options import Reading
from fedcore_clients.tables.rows import build_table
from fedcore_clients.tables.spelling import listing, quote, spell
from fedcore_clients.tables.table import Request, Table
from fedcore_clients.tables.vocabulary import Vocabulary

_LAST_ROW = 2**20
_LATE_ROW = re.compile(rb'row r="(\d{7,})"')
_MERGED = re.compile(rb'mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')
# A formula whose result is empty text is marked t="str", and has been calculated.
_UNCALCULATED = re.compile(rb'<c r="([A-Z]+\d+)"(?![^>]*t="str")[^>]*><f[^>]*(?:/>|>[^<]*</f>)(?:<v ?/>|<v></v>)?</c>')


def read_workbook(raw: bytes, request: Request, reading: Reading) -> Table:
    try:
        with zipfile.ZipFile(io.BytesIO(raw)) as archive, warnings.catch_warnings():
            # openpyxl warns of every style and extension that it drops.
            warnings.simplefilter("ignore")
            if not any(name.startswith("xl/") and name.endswith(".xml") for name in archive.namelist()):
                raise InputError(f"{request.path}: this is no xlsx workbook.\nUnpack it, or save it as xlsx or CSV.")
            check_bytes(request.path, sum(member.file_size for member in archive.infolist()))
            book = openpyxl.load_workbook(io.BytesIO(raw), read_only=True, data_only=True)
            sheet, header = _choose_sheet(book.worksheets, request, reading)
            source = f"{request.path}, sheet {quote(sheet.title)}" if len(book.worksheets) > 1 else str(request.path)
            rows = _as_shown(_rows(sheet), archive.read(sheet._worksheet_path), request)
            return build_table(rows, header, request, reading, source, None)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # A damaged workbook raises whatever its zip or XML parser happens to.
        raise InputError(f"{request.path}: this workbook is damaged ({error}).\nSave or copy it again.") from None


def _choose_sheet(sheets: list[Any], request: Request, reading: Reading) -> tuple[Any, Header | None]:
    titles = [sheet.title for sheet in sheets]
    if reading.sheet is not None:
        index = Vocabulary(titles).find(reading.sheet)
        if index is None:
            raise InputError(
                f"{request.path}: there is no sheet {quote(reading.sheet)}.\n"
                f"Set app.reading.sheet to one of {listing(titles)}."
            )
        sheets = [sheets[index]]
    fits = []
    for sheet in sheets:
        sample = list(islice(_rows(sheet), SEARCHED_ROWS + (reading.header or 0)))
        if header := find_header(sample, request.names, reading.header):
            fits.append((sheet, header))
    most = max((header.matches for _, header in fits), default=0)
    best = [(sheet, header) for sheet, header in fits if header.matches == most]
    if len(best) > 1 and request.names and not most:
        raise InputError(
            f"{request.path}: there is no column {quote(request.names[0])} on any sheet.\n"
            f"Correct the name, or set app.reading.sheet to one of {listing(titles)} to see that sheet's columns."
        )
    if len(best) > 1 and most == len(request.names):
        raise InputError(
            f"{request.path}: more than one sheet could be the table.\n"
            f"Set app.reading.sheet to one of {listing(sheet.title for sheet, _ in best)}."
        )
    return best[0] if best else (sheets[0], None)


def _rows(sheet: Any) -> Iterator[Row]:
    # The size that a sheet claims is often wrong, and openpyxl would stop there.
    sheet.reset_dimensions()
    for line, values in enumerate(sheet.iter_rows(values_only=True), 1):
        yield line, [spell(value) for value in values]


def _as_shown(rows: Iterator[Row], xml: bytes, request: Request) -> Iterator[Row]:
    """Fills in the cells that are stored empty without being so: openpyxl's streaming mode reports neither kind."""
    # openpyxl would make up every empty row above such a one.
    if any(int(row) > _LAST_ROW for row in _LATE_ROW.findall(xml)):
        raise ValueError(f"it has a row below a sheet's last, {_LAST_ROW:,}")
    merged: dict[int, list[tuple[int, int]]] = {}
    for area in _MERGED.findall(xml):
        column, top, _, bottom = range_boundaries(area.decode())
        if bottom > top:
            merged.setdefault(top, []).append((column, bottom))
    formulas: dict[int, list[int]] = {}
    for cell in _UNCALCULATED.findall(xml) if b"<f" in xml else ():
        column, line, _, _ = range_boundaries(cell.decode())
        formulas.setdefault(line, []).append(column)
    carried: list[tuple[int, int, str]] = []
    for line, cells in rows:
        check_shape(request.path, line, 0)
        carried = [(column, bottom, text) for column, bottom, text in carried if bottom >= line]
        shown = {column: text for column, _, text in carried}
        shown |= dict.fromkeys(formulas.get(line, ()), "=formula, never calculated: save the file in Excel")
        for column, text in shown.items():
            cells.extend([""] * (column - len(cells)))
            cells[column - 1] = text
        carried += [
            (column, bottom, cells[column - 1]) for column, bottom in merged.get(line, ()) if cells[column - 1 :]
        ]
        yield line, cells
