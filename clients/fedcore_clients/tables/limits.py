"""The most that is read. Each limit is checked before the work that it bounds."""

from pathlib import Path

from fedcore.api import InputError

MAX_BYTES = 2**30
MAX_ROWS = 10_000_000
MAX_COLUMNS = 16_384
MAX_CELLS = 250_000_000
MAX_CATEGORIES = 1000
MAX_NUMBER = 1e15


def check_bytes(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(
            f"{path}: a table has at most {MAX_BYTES >> 20:,} MiB, uncompressed.\nExport only the job's columns."
        )


def check_shape(path: Path, rows: int, columns: int) -> None:
    if rows > MAX_ROWS:
        raise InputError(f"{path}: a table has at most {MAX_ROWS:,} rows.\nExport a sample of them.")
    if columns > MAX_COLUMNS:
        raise InputError(f"{path}: a table has at most {MAX_COLUMNS:,} columns.\nExport only the job's columns.")
    if rows * columns > MAX_CELLS:
        raise InputError(f"{path}: at most {MAX_CELLS:,} cells are read.\nUse fewer rows or fewer columns.")
