"""Tells a file's format from its bytes, since names mislead, and reads it."""

import gzip
import io
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from fedcore.api import InputError
from fedcore_clients.tables import limits
from fedcore_clients.tables.delimited import read_delimited
from fedcore_clients.tables.findings import shown
from fedcore_clients.tables.options import Reading
from fedcore_clients.tables.sidecar import advice, path_beside, read_sidecar
from fedcore_clients.tables.table import Request, Table

_UNREADABLE = {
    b"\xd0\xcf\x11\xe0": "an old or password-protected Excel workbook",
    b"%PDF-": "a PDF",
    b"SQLite format": "a database",
    b"$FL2": "an SPSS file",
    b"<stata_dta>": "a Stata file",
    b"<?xml": "XML",
    b"<!DOCTYPE": "a web page",
    b"<html": "a web page",
    b"version https://git-lfs": "a Git LFS pointer",
}


def read_table(
    path: Path,
    names: Sequence[str] = (),
    reading: Reading | None = None,
    _words: Sequence[str] = (),
    *,
    everything: bool = False,
    optional: Sequence[str] = (),
) -> Table:
    """Reads the named columns as text; with `everything` or no names, all of them. It follows the table's sidecar.

    `optional` columns are read if they are there. A file that cannot be read at all raises `InputError`.
    Lesser problems are left in the table's findings.
    """
    path, reading = Path(shown(path)), reading or Reading()
    raw, sidecar = _contents(path), read_sidecar(path)
    request = Request(path, list(dict.fromkeys(names)), everything, optional)
    if sidecar:
        request, reading = sidecar.ask(request), sidecar.settle(reading)
    # A table that is read whole has no job yet, so there is nothing to map it to.
    advise: Callable[[str], str] = partial(advice, path, sidecar) if sidecar or not everything else lambda _: ""
    try:
        table = _read(raw, request, reading)
    except InputError as error:
        raise InputError(f"{error} {advise(str(error))}".rstrip()) from None
    table.findings.advice = advise
    if sidecar is None:
        return table
    return sidecar.translate(table, [*names, *optional], everything or not names, path_beside(path).name)


def _read(raw: bytes, request: Request, reading: Reading) -> Table:
    if raw.startswith(b"PK\x03\x04"):
        from fedcore_clients.tables.workbook import read_workbook

        return read_workbook(raw, request, reading)
    if raw.startswith(b"PAR1") and not raw[4:5].decode("latin-1").isprintable():
        from fedcore_clients.tables.parquet import read_parquet

        return read_parquet(raw, request)
    for start, kind in _UNREADABLE.items():
        if raw.startswith(start):
            raise InputError(f"{request.path}: this is {kind}.\nSave the table as CSV, xlsx or Parquet.")
    return read_delimited(raw, request, reading)


def _contents(path: Path) -> bytes:
    try:
        limits.check_bytes(path, path.stat().st_size)
        with path.open("rb") as file:
            raw = _bounded(file, path)
    except OSError as error:
        raise InputError(f"{path}: cannot read this file ({error.strerror}).\nCheck the path.") from None
    if not raw.startswith(b"\x1f\x8b"):
        return raw
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(raw)) as unpacked:
            return _bounded(unpacked, path)
    except (OSError, EOFError, zlib.error):
        raise InputError(f"{path}: this gzip file is damaged or cut off.\nCompress or copy it again.") from None


def _bounded(file: io.BufferedIOBase, path: Path) -> bytes:
    """A pipe or a compressed stream does not tell its size beforehand."""
    contents = io.BytesIO()
    while block := file.read(2**22):
        limits.check_bytes(path, contents.tell() + len(block))
        contents.write(block)
    return contents.getvalue()
