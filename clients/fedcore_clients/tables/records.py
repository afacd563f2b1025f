"""Cuts text into records under a fixed layout, so that nothing in one record can change how another is read."""

import codecs
import csv
import re
from collections.abc import Iterator
from enum import Enum
from itertools import islice

from fedcore.api import decode
from fedcore_clients.tables.delimited import lines_of
from fedcore_clients.tables.options import Layout

_HEIGHT = re.compile(r"\d' ?\d\d?(\.\d)?\"")


class Flaw(Enum):
    """Why a row is not read, in words that follow "row"."""

    OPEN_QUOTE = "with a quote that is not closed on its line"
    UNSPLIT = "with a stray line end or an overlong cell"
    SHORT = "with fewer cells than the header"
    LONG = "with more cells than the header"


Record = tuple[int, list[str] | Flaw]
"""A line's number, and its cells."""


def records(raw: bytes, layout: Layout) -> Iterator[Record]:
    """The header, and then each record below it."""
    encoding, separator, line = (
        _byte_order(raw, layout.encoding or "utf-8"),
        layout.separator or ",",
        layout.header or 1,
    )
    feed, back = (end.encode(encoding) for end in "\n\r")
    offset, last_end = 0, b""

    def text(start: int, end: int | None) -> str:
        return decode(raw[start:end], "", encoding, fixed=True).text

    def head() -> Iterator[str]:
        nonlocal offset, last_end
        for end in re.finditer(b"|".join(map(re.escape, (back + feed, back, feed))), raw):
            start, offset, last_end = offset, end.end(), end[0]
            yield text(start, offset)
        start, offset = offset, len(raw)
        yield text(start, None)

    reader = csv.reader(islice(head(), line - 1, None), delimiter=separator, skipinitialspace=True)
    try:
        header = next(reader, [])
    except csv.Error:
        return
    yield line, header
    line += reader.line_num
    if layout.multiline:
        yield from _multiline(text(offset, None).removesuffix("\x1a"), separator, line)
        return
    # The bytes are cut before they are decoded: in UTF-16 one odd byte would otherwise garble every later row.
    ending = layout.line_end.encode(encoding) if layout.line_end else last_end or feed
    widest = max(len(header), layout.width or 0)
    while offset < len(raw):
        end = raw.find(ending, offset)
        end = len(raw) if end < 0 else end
        record = text(offset, end).strip("\r\n\x1a")
        cells = _split(record, separator)
        # A line feed in a file of CRLFs is within a cell, as Excel writes it, or ends a row added on another system.
        if "\n" in record and record.count(separator) >= widest and (isinstance(cells, Flaw) or record.count('"') % 2):
            yield from enumerate((_split(part, separator) for part in record.split("\n")), line)
            line += record.count("\n")
        else:
            yield line, cells
        line, offset = line + 1, end + len(ending)


def _byte_order(raw: bytes, encoding: str) -> str:
    """A name under which any part of the file can be decoded."""
    name = codecs.lookup(encoding).name.removesuffix("-sig")
    if name in ("utf-16", "utf-32"):
        return f"{name}-be" if raw.startswith("\ufeff".encode(f"{name}-be")) else f"{name}-le"
    return name


def _split(record: str, separator: str) -> list[str] | Flaw:
    reader = csv.reader((record, ""), delimiter=separator, skipinitialspace=True)
    try:
        cells = next(reader)
    except csv.Error:
        return Flaw.UNSPLIT
    # The last line of a cell that has several can look like a row, with words of that cell in its first columns.
    closes = record.count('"') % 2 and any(cell.endswith('"') and not _HEIGHT.fullmatch(cell) for cell in cells)
    return Flaw.OPEN_QUOTE if closes or reader.line_num > 1 else cells


def _multiline(body: str, separator: str, first: int) -> Iterator[Record]:
    reader = csv.reader(lines_of(body), delimiter=separator, skipinitialspace=True)
    while True:
        line = first + reader.line_num
        try:
            yield line, next(reader)
        except csv.Error:
            yield line, Flaw.UNSPLIT
        except StopIteration:
            return
