"""An Excel workbook's sheets, as rows of the text that Excel shows."""

import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from openpyxl.utils import coordinate_to_tuple, range_boundaries
from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser

from fedcore.api import InputError
from fedcore_clients.tables.header import Row
from fedcore_clients.tables.limits import check_bytes, check_shape
from fedcore_clients.tables.spelling import UNREADABLE, quote, spell
from fedcore_clients.tables.xlsx import worksheets

UNCALCULATED = f"{UNREADABLE} (a formula that was never calculated)"

_LAST_ROW = 2**20
_MERGED = re.compile(rb'<(?:\w+:)?mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')
_STALE = re.compile(rb'<(?:\w+:)?calcPr[^>]* fullCalcOnLoad="(?:1|true)"')
_STRICT = {
    b"http://purl.oclc.org/ooxml/spreadsheetml/main": b"http://schemas.openxmlformats.org/spreadsheetml/2006/main",
    b"http://purl.oclc.org/ooxml/officeDocument/": b"http://schemas.openxmlformats.org/officeDocument/2006/",
}


@dataclass(frozen=True)
class Sheet:
    title: str
    source: str
    """The file, and the sheet if it has several."""
    _path: Path
    _sheet: Any
    _archive: zipfile.ZipFile
    _stale: bool

    def rows(self) -> Iterator[Row]:
        """A vertically merged cell holds for each of its rows, though the file stores it in the first alone."""
        xml = self._archive.read(self._sheet._worksheet_path)
        merged: dict[int, list[tuple[int, int]]] = {}
        # They are listed below the cells, whose own text could pass for one.
        for area in _MERGED.findall(xml, xml.rfind(b"sheetData>")):
            column, top, _, bottom = range_boundaries(area.decode())
            if bottom > top:
                merged.setdefault(top, []).append((column, bottom))
        carried: list[tuple[int, int, str]] = []
        last = 0
        for line, cells in self._stored(xml):
            check_shape(self._path, line, 0)
            # Rows that the file lacks take no merged cell, or a patient added below them would bring them all in.
            yield from ((empty, []) for empty in range(last + 1, line))
            last = max(line, last)
            carried = [(column, bottom, text) for column, bottom, text in carried if bottom >= line]
            for column, _, text in carried:
                _put(cells, column, text)
            carried += [
                (column, bottom, cells[column - 1]) for column, bottom in merged.get(line, ()) if cells[column - 1 :]
            ]
            yield line, cells

    def _stored(self, xml: bytes) -> Iterator[Row]:
        for line, stored in _Parser(xml, self._sheet, self._stale).parse():
            if line > _LAST_ROW:
                raise ValueError(f"it has a row below a sheet's last, {_LAST_ROW:,}")
            cells: list[str] = []
            for cell in stored:
                _put(cells, cell["column"], spell(cell["value"]))
            yield line, cells


class _Parser(WorkSheetParser):  # type: ignore[misc]
    """openpyxl's own gives up on a sheet at one bad cell, and does not say which values are formulas'."""

    col_counter: int

    def __init__(self, xml: bytes, sheet: Any, stale: bool) -> None:
        book, self._stale = sheet.parent, stale
        formats = {"date_formats": book._date_formats, "timedelta_formats": book._timedelta_formats}
        super().__init__(io.BytesIO(xml), sheet._shared_strings, data_only=True, epoch=book.epoch, **formats)

    def parse_cell(self, element: Any) -> dict[str, Any]:
        before = self.col_counter
        try:
            cell: dict[str, Any] = super().parse_cell(element)
        except (ValueError, LookupError, OverflowError, TypeError):
            self.col_counter = coordinate_to_tuple(element.get("r"))[1] if element.get("r") else before + 1
            return {"column": self.col_counter, "value": UNREADABLE}
        # A formula whose result is empty text is marked t="str". Programs that cannot calculate store nothing or 0.
        unset = (cell["value"] is None and element.get("t") != "str") or (self._stale and cell["value"] == 0)
        return cell | {"value": UNCALCULATED} if unset and element.find(FORMULA_TAG) is not None else cell


@contextmanager
def open_sheets(raw: bytes, path: Path) -> Iterator[list[Sheet]]:
    try:
        with zipfile.ZipFile(io.BytesIO(raw)) as archive, warnings.catch_warnings():
            # openpyxl warns of every extension that it drops.
            warnings.simplefilter("ignore")
            if not any(name.startswith("xl/") and name.endswith(".xml") for name in archive.namelist()):
                raise InputError(f"{path}: this is no xlsx workbook.\nUnpack it, or save it as xlsx or CSV.")
            check_bytes(path, sum(member.file_size for member in archive.infolist()))
            about = b"".join(
                archive.read(name) for name in archive.namelist() if re.fullmatch(r"xl/workbook\w*\.xml", name)
            )
            saved = _transitional(archive) if any(space in about for space in _STRICT) else raw
            sheets = worksheets(saved)
            if not sheets:
                raise ValueError("it has no sheet")
            with zipfile.ZipFile(io.BytesIO(saved)) as members:
                yield [
                    Sheet(
                        sheet.title,
                        f"{path}, sheet {quote(sheet.title)}" if len(sheets) > 1 else str(path),
                        path,
                        sheet,
                        members,
                        bool(_STALE.search(about)),
                    )
                    for sheet in sheets
                ]
    except (InputError, MemoryError):
        raise
    except Exception as error:  # A damaged workbook raises whatever its zip or XML parser happens to.
        raise InputError(f"{path}: this workbook is damaged ({error}).\nSave or copy it again.") from None


def _transitional(archive: zipfile.ZipFile) -> bytes:
    """A "Strict Open XML" workbook under the usual namespaces, which are all that openpyxl knows."""
    with zipfile.ZipFile(saved := io.BytesIO(), "w") as copy:
        for name in archive.namelist():
            contents = archive.read(name)
            for strict, usual in _STRICT.items():
                contents = contents.replace(strict, usual)
            copy.writestr(name, contents)
    return saved.getvalue()


def _put(cells: list[str], column: int, text: str) -> None:
    cells.extend([""] * (column - len(cells)))
    cells[column - 1] = text
