"""Works out a table's layout once, for its owner's schema, and says what is ambiguous about it."""

import gzip
import re
import zipfile
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

from fedcore.api import InputError, decode
from fedcore_clients.formats import Format
from fedcore_clients.tables.delimited import find_layout, lines_of, sample_rows
from fedcore_clients.tables.files import format_of, read_columnar
from fedcore_clients.tables.fixed import LeftOut, read_fixed
from fedcore_clients.tables.header import Header
from fedcore_clients.tables.numerals import Habit, TwoWays, decimal_mark, parse
from fedcore_clients.tables.options import Layout
from fedcore_clients.tables.records import Flaw
from fedcore_clients.tables.rows import is_summary, is_total, no_header, usual_width
from fedcore_clients.tables.spelling import UNREADABLE, count_of, on_line, quote
from fedcore_clients.tables.table import Request, Table

_HEAD_BYTES = 2**20
_FOOTNOTES = 10
_TABLE_SUFFIXES = {".csv", ".tsv", ".tab", ".psv"}
_CURES = {
    Flaw.SHORT: "Complete them. If only empty cells at their end are left off, set app.reading.short_rows = true.",
    Flaw.LONG: "Put quotes around any cell that holds the separator. If that is wrong, set app.reading.separator.",
    Flaw.UNSPLIT: "Save the file again, with one kind of line end.",
}


def is_table(path: Path) -> bool:
    """From the file's start: whether it has a table's format, or is text with a header and regular columns."""
    with path.open("rb") as file:
        packed = Format.of(file.read(2)) is Format.GZIP
    with (gzip.open if packed else open)(path, "rb") as file:
        raw = file.read(_HEAD_BYTES)
    kind = format_of(raw, path)
    if kind is Format.ZIP:
        with zipfile.ZipFile(path) as archive:
            return any(name.startswith("xl/") for name in archive.namelist())
    if kind is not Format.TEXT:
        return True
    # Separators and line ends are the same bytes in every encoding, but for the zeros of UTF-16 and UTF-32.
    wide = raw.startswith((b"\xff\xfe", b"\xfe\xff")) or raw[:2].count(0) == 1
    text = decode(raw.replace(b"\0", b"").lstrip(b"\xff\xfe") if wide else raw, path, fixed=True).text
    request = Request(path, ())
    separator, header = find_layout(text, request, Layout())
    if header is None or len(names := list(filter(str.strip, header.cells))) < 2:
        return False
    if not _TABLE_SUFFIXES.isdisjoint(map(str.lower, path.suffixes)):
        return True
    rows = [cells for line, cells in sample_rows(text, separator, request, Layout()) if line > header.line and cells]
    rows = [cells for cells in rows if not cells[0].startswith("#")]
    if rows and len(rows[-1]) == 1:  # A closing note.
        rows.pop()
    width = usual_width(enumerate(rows), header.cells)
    if separator == "|" and not header.cells[0].strip():  # A table within Markdown.
        return False
    sentences = sum(len(name.split()) > 4 for name in names) >= len(names) / 2
    if (
        sentences
        or names[-1].endswith((".", "?", "!", "}"))
        or sum(len(cells) == width for cells in rows) < 0.7 * len(rows)
    ):
        return False
    # Any words have spaces between them, and many have commas.
    numbers = any(all(parse(cells[at]) for cells in rows if len(cells) == width) for at in range(len(names)))
    return bool(rows) and (separator != " " or (numbers and not any(map(parse, names))))


def settle(raw: bytes, request: Request, given: Layout) -> tuple[Layout, Table]:
    """The layout but for its decimal mark, and the whole table as it reads under that."""
    kind = format_of(raw, request.path)
    notes: list[str] = []
    if kind is Format.TEXT:
        layout, notes = _of_text(raw, request, given)
    elif kind is Format.ZIP:
        layout = _of_workbook(raw, request, given)
    else:
        table = read_columnar(raw, kind, request, given)
        return given.model_copy(update={"encoding": table.encoding or given.encoding}), table
    table, left_out = read_fixed(raw, request, layout)
    if kind is Format.ZIP:
        from fedcore_clients.tables.workbook import refuse_uncalculated

        refuse_uncalculated(table)
    if above := (layout.header or 1) - 1:
        notes.append(f"left out {count_of(above, 'line')} above line {layout.header}, which names the columns.")
    for note in notes:
        table.findings.note(note)
    _review_flaws(table, left_out, layout)
    _review_ending(table, left_out, layout)
    return layout, table


def find_decimal(table: Table, names: Iterable[str]) -> str:
    """The mark that these columns' numbers show. A number that they leave open is among the table's problems."""
    habits: dict[str, Habit] = {}
    two_ways: dict[tuple[str, str], int] = {}
    for name in names:
        habits[name] = Habit.NONE
        for code, text in table.columns[name].used():
            if isinstance(parsed := parse(text), TwoWays):
                two_ways.setdefault((name, parsed.mark), code)
            elif parsed:
                habits[name] |= parsed[1]
    habit, semicolons = Habit.NONE, table.separator == ";"
    for each in habits.values():
        habit |= each
    marks = {(name, mark): decimal_mark(mark, habits[name], habit, semicolons) for name, mark in two_ways}
    if not marks:
        return "," if habit == Habit.DECIMAL_COMMA or (semicolons and not habit) else "."
    if len(set(marks.values())) > 1 or None in marks.values():
        place = min(marks, key=lambda each: marks[each] is not None)
        cells = table.columns[place[0]]
        table.findings.problem(
            f"{quote(cells.texts[two_ways[place]])} may have three decimals, or may be in the thousands.",
            'Set app.reading.decimal to "," or ".", whichever is the decimal mark.',
            int(table.lines[(cells.codes == two_ways[place]).argmax()]),
            place[0],
        )
    return next(iter(marks.values())) or "."


def _of_text(raw: bytes, request: Request, given: Layout) -> tuple[Layout, list[str]]:
    try:
        decoded = decode(raw, request.path, given.encoding)
        notes = [decoded.note] if decoded.note else []
    except InputError:
        decoded = decode(raw, request.path, given.encoding, fixed=True)
        lines = list(lines_of(decoded.text))
        bad = [number for number, line in enumerate(lines, 1) if UNREADABLE in line]
        # A few bad lines among sound ones do not put the encoding in doubt.
        if not bad or not (given.encoding or len(bad) <= max(len(lines) // 100, 1)) or "\0" in decoded.text[:4]:
            raise
        where = f"{count_of(len(bad), 'line')}, {on_line(len(bad), bad[0])}"
        notes = [f"has bytes that are not {decoded.encoding} in {where}. A cell that holds one cannot be read."]
    text = decoded.text
    separator, header = find_layout(text, request, given)
    header = _require(header, request, given)
    if any(cell.count(separator) > 1 and re.search("[\r\n]", cell) for cell in header.cells):
        raise InputError(f"{request.path}, line {header.line}: a quote opens here and takes in rows.\nClose it.")
    below = [row for row in sample_rows(text, separator, request, given) if row[0] > header.line]
    width = usual_width(below, header.cells)
    found = {
        "encoding": given.encoding if given.encoding and raw.isascii() and b"\0" not in raw[:4] else decoded.encoding,
        "separator": separator,
        "header": header.line,
        "width": given.width or (width if _ends_empty(below, header, width) else None),
        # Otherwise a first row that began with a line feed would make the header's end look like CRLF.
        "line_end": given.line_end
        or ("\r" if next(islice(lines_of(text), header.line - 1, None))[-1] == "\r" else None),
    }
    return given.model_copy(update=found), notes


def _ends_empty(rows: list[tuple[int, list[str]]], header: Header, width: int) -> bool:
    """Whether rows of this width differ from the header only in closing separators."""
    return width != len(header.cells) and any(
        len(cells) == width and not "".join(cells[len(header.cells) :]).strip() for _, cells in rows
    )


def _of_workbook(raw: bytes, request: Request, given: Layout) -> Layout:
    from fedcore_clients.tables.sheets import open_sheets
    from fedcore_clients.tables.workbook import choose_sheet

    with open_sheets(raw, request.path) as sheets:
        sheet, header = choose_sheet(sheets, request, given)
    return given.model_copy(update={"sheet": sheet.title, "header": _require(header, request, given).line})


def _require(header: Header | None, request: Request, given: Layout) -> Header:
    if header is None:
        raise no_header(str(request.path), given)
    # If some names are numbers, a patient's row that has none can pass for the header, and be written into the schema.
    if header.rival:
        raise InputError(
            f"{request.path}: line {header.rival} or line {header.line} may be the one that names the columns.\n"
            f"Say which, as in app.reading.header = {header.rival}. If neither is, add a first row that does."
        )
    return header


def _review_flaws(table: Table, left_out: LeftOut, layout: Layout) -> None:
    if lines := left_out.flawed.get(Flaw.OPEN_QUOTE):
        table.findings.note(
            f"a cell may run over several lines, from line {lines[0]}. Remove its line breaks, or set "
            "app.reading.multiline = true; one stray quote can then spoil other patients' rows, which ε does not cover."
        )
        return
    for flaw, lines in left_out.flawed.items():
        settled = flaw is Flaw.SHORT and layout.short_rows is not None
        if len(lines) > max(1, len(table) / 20) and not settled:
            table.findings.problem(f"from here on there are {len(lines):,} rows {flaw.value}.", _CURES[flaw], lines[0])
        elif flaw is Flaw.SHORT and not settled:
            table.findings.note(
                "if short rows only leave off their last empty cells, set app.reading.short_rows = true."
            )


def _review_ending(table: Table, left_out: LeftOut, layout: Layout) -> None:
    closing = list(left_out.closing)
    if layout.footer:
        kept = set(table.lines[-layout.footer :].tolist())
        for line, cells in closing[-layout.footer :]:
            if line in kept and len(list(filter(str.strip, cells))) > 1 and not is_summary(cells):
                table.findings.note(
                    f"line {line} is in the footer, yet a job with DP reads it as data. If it is not, delete it."
                )
    if layout.footer is not None:
        return
    for back, (line, cells) in enumerate(reversed(closing[-_FOOTNOTES:]), 1):
        filled = list(filter(str.strip, cells))
        if len(filled) > 1:
            if is_total(filled[0]) and not any(filled[0] in above for _, above in closing[:-back]):
                table.findings.problem(
                    f"this row begins with {quote(filled[0])}, so it may be a summary of the others.",
                    f"If it is, delete it or set app.reading.footer = {back}. If it is data, set it to 0.",
                    line,
                )
            return
