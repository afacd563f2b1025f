"""Reads a text file, however it was saved, and finds its records."""

import codecs
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from fedcore.api import InputError

MAX_BYTES = 2**28
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_OTHER_FORMATS = {
    b"%PDF-": "a PDF",
    b"PK\x03\x04": "a zip archive or an office document",
    b"\xd0\xcf\x11\xe0": "an office document",
    b"{\\rtf": "rich text",
    b"\x1f\x8b": "compressed",
    b"version https://git-lfs": "a Git LFS pointer",
}
_CURE = "Save it as plain text, in UTF-8."

Record = Literal["line", "paragraph"]


def read(path: Path) -> str:
    """Every line, the last included, ends with one line feed."""
    raw = _contents(path)
    for start, kind in _OTHER_FORMATS.items():
        if raw.startswith(start):
            raise InputError(f"{path}: this is {kind}.\n{_CURE}")
    encoding = next((name for mark, name in _MARKS.items() if raw.startswith(mark)), "utf-8")
    try:
        text = _with_line_feeds(raw.decode(encoding).removeprefix("\ufeff").removesuffix("\x1a"))
    except UnicodeDecodeError as error:
        line = _with_line_feeds(raw[: error.start].decode(encoding, errors="replace")).count("\n") + 1
        raise InputError(f"{path}, line {line}: this is not {encoding.upper()} text.\n{_CURE}") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"{path}, line {line}: there is a zero byte, which text never has.\n{_CURE}")
    # An accent may be saved as a character of its own, which looks the same and would be other tokens.
    text = unicodedata.normalize("NFC", text.rstrip("\n"))
    return text and f"{text}\n"


def records(text: str, record: Record) -> Iterator[tuple[int, str]]:
    """Each with the number of its first line. A paragraph ends with one blank line, whatever follows it in the file."""
    lines: list[str] = []
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            if lines:
                yield number - len(lines), "\n".join(lines) + "\n\n"
            lines = []
        elif record == "line":
            yield number, f"{line}\n"
        else:
            lines.append(line)


def _with_line_feeds(text: str) -> str:
    return re.sub("\r\n?", "\n", text)


def _contents(path: Path) -> bytes:
    if path.is_dir():
        raise InputError(f"{path}: this is a folder.\nJoin its texts into one file, and name that.")
    try:
        with path.open("rb") as file:
            # A pipe does not tell its size beforehand.
            if path.stat().st_size <= MAX_BYTES and len(raw := file.read(MAX_BYTES + 1)) <= MAX_BYTES:
                return raw
    except OSError as error:
        raise InputError(f"{path}: cannot read this file ({error.strerror}).\nCheck the path.") from None
    raise InputError(f"{path}: a text has at most {MAX_BYTES >> 20} MiB.\nUse a part of it.")
