"""Opens a workbook without its fonts, colours and borders. openpyxl refuses a whole file for one cell's odd font."""

import io
from typing import Any

from openpyxl.reader.excel import ExcelReader
from openpyxl.styles.numbers import builtin_format_code, is_date_format, is_timedelta_format
from openpyxl.xml.constants import ARC_STYLE, SHARED_STRINGS
from openpyxl.xml.functions import fromstring, iterparse


def worksheets(raw: bytes) -> list[Any]:
    """openpyxl's read-only sheets."""
    reader = ExcelReader(io.BytesIO(raw), read_only=True, data_only=True, keep_links=False)
    reader.read_manifest()
    if strings := reader.package.find(SHARED_STRINGS):
        reader.shared_strings = _shared_strings(reader.archive.read(strings.PartName[1:]))
    reader.read_workbook()
    formats = _number_formats(reader.archive.read(ARC_STYLE)) if ARC_STYLE in reader.valid_files else []
    reader.wb._date_formats = {style for style, code in enumerate(formats) if is_date_format(code)}
    reader.wb._timedelta_formats = {style for style, code in enumerate(formats) if is_timedelta_format(code)}
    reader.read_worksheets()
    return list(reader.wb.worksheets)


def _shared_strings(xml: bytes) -> list[str]:
    strings = []
    for _, node in iterparse(io.BytesIO(xml)):
        if node.tag.rpartition("}")[2] == "si":
            parts = (*node.iterfind("{*}t"), *node.iterfind("{*}r/{*}t"))
            # "_x005F_" is an escaped underscore.
            strings.append("".join(part.text or "" for part in parts).replace("x005F_", ""))
            node.clear()
    return strings


def _number_formats(xml: bytes) -> list[str | None]:
    """Each style's, which alone tells a date from a number."""
    styles = fromstring(xml)
    custom = {int(each.get("numFmtId")): each.get("formatCode") for each in styles.iterfind("{*}numFmts/{*}numFmt")}
    numbers = (int(style.get("numFmtId", 0)) for style in styles.iterfind("{*}cellXfs/{*}xf"))
    return [custom.get(number) or builtin_format_code(number) for number in numbers]
