"""CSV and its kin, in any usual encoding, with any usual separator and line end."""

import codecs
import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from fedcore.api import InputError
from fedcore_clients.tables.header import SEARCHED_ROWS, Header, Row, find_header
from fedcore_clients.tables.limits import check_shape
from fedcore_clients.tables.options import Reading
from fedcore_clients.tables.rows import build_table
from fedcore_clients.tables.table import Request, Table

_SEPARATORS = "\t;,| "
_SAMPLE_BYTES = 2**22
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_LEGACY = (
    *("cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp874"),
    *("cp932", "gb18030", "cp949", "cp950", "mac_roman", "cp850"),
)


def read_delimited(raw: bytes, request: Request, reading: Reading) -> Table:
    encoding, guessed = _encoding(raw, request, reading)
    check_shape(request.path, max(raw.count(b"\n"), raw.count(b"\r")) - 1, 0)
    if encoding == "utf-8-sig" or guessed:
        raw = raw.removesuffix(b"\x1a")  # The end-of-file mark of DOS, which some exports still write.
    start = raw[:_SAMPLE_BYTES].decode(encoding, errors="replace")
    if start.count("\0") > len(start) // 500 + 1:
        raise InputError(f"{request.path}: this is not a table in text.\nSave it as CSV, xlsx or Parquet.")
    hint = re.match(r'"?sep=([^"\r\n])"?[\r\n]', start)
    separators = reading.separator or (hint[1] if hint else _SEPARATORS)
    headers = {each: _header(start, each, request, reading) for each in separators}
    separator = max(headers, key=lambda each: _fit(headers[each], each))
    with io.TextIOWrapper(io.BytesIO(raw), encoding, errors="replace", newline="") as text:
        rows = _rows(text, separator, request)
        table = build_table(rows, headers[separator], request, reading, str(request.path), separator)
    if not guessed:
        return table
    table.findings.note(f"is not UTF-8, so it was read as {encoding}. If that is wrong, set app.reading.encoding.")
    return replace(table, guessed_encoding=encoding)


def _rows(text: io.TextIOBase, separator: str, request: Request) -> Iterator[Row]:
    reader = csv.reader(text, delimiter=separator, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error:
        raise InputError(
            f"{request.path}, line {line}: a cell runs on for over {csv.field_size_limit():,} characters.\n"
            "Close the quote that opens it, or shorten it."
        ) from None


def _header(start: str, separator: str, request: Request, reading: Reading) -> Header | None:
    sample: list[Row] = []
    # The wrong separator may make an overlong cell. With the right one, reading the whole file reports it.
    with suppress(InputError):
        rows = _rows(io.StringIO(start, newline=""), separator, request)
        sample.extend(islice(rows, SEARCHED_ROWS + (reading.header or 0)))
    return find_header(sample, request.names, reading.header)


def _fit(header: Header | None, separator: str) -> tuple[int, bool, int]:
    if header is None:
        return -1, False, 0
    split = len(header.cells) > 1
    return (
        header.matches,
        split and separator != " ",
        header.regular if split or header.matches or separator == "," else 0,
    )


def _encoding(raw: bytes, request: Request, reading: Reading) -> tuple[str, bool]:
    """The encoding, and whether it is a guess. Unicode is known by its bytes, so one job reads files of each kind."""
    for mark, encoding in _MARKS.items():
        if raw.startswith(mark):
            return _verified(raw, encoding, request), False
    even, odd = raw[0:400:2].count(0), raw[1:400:2].count(0)
    if max(even, odd) > max(len(raw[:400]) // 8, 4 * min(even, odd)):
        return _verified(raw, "utf-16-be" if even > odd else "utf-16-le", request), False
    if raw.startswith(codecs.BOM_UTF8):
        return _verified(raw, "utf-8-sig", request), False
    if _first_bad_line(raw, "utf-8") is None:
        return "utf-8-sig", False
    if reading.encoding:
        return _verified(raw, reading.encoding, request), False
    words = [word.casefold() for word in (*request.names, *request.words) if not word.isascii()]

    def words_found(encoding: str) -> int:
        text = raw[:_SAMPLE_BYTES].decode(encoding, errors="replace").casefold() if words else ""
        return sum(word in text for word in words)

    return max(_LEGACY, key=words_found), True


def _verified(raw: bytes, encoding: str, request: Request) -> str:
    if line := _first_bad_line(raw, encoding):
        raise InputError(
            f"{request.path}, line {line}: this is not {encoding.removesuffix('-sig')} text.\n"
            "Save the file again as UTF-8."
        )
    return encoding


def _first_bad_line(raw: bytes, encoding: str) -> int | None:
    decoder = codecs.getincrementaldecoder(encoding)()
    end = 0
    try:
        for end in range(_SAMPLE_BYTES, len(raw) + _SAMPLE_BYTES, _SAMPLE_BYTES):
            decoder.decode(raw[end - _SAMPLE_BYTES : end], final=end >= len(raw))
    except UnicodeError:
        before = raw[:end].decode(encoding, errors="replace").partition("\ufffd")[0]
        return max(before.count("\n"), before.count("\r")) + 1
    return None
