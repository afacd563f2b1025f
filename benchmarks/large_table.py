"""Time and peak memory to load and split a table at two sizes, and the time to refuse one past each limit.

    python benchmarks/large_table.py [--rows 1000000]

Each measurement has a process of its own, since a process's peak memory never falls. Linux and macOS only.
"""

import argparse
import gzip
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

NUMBERS = [f"number{index}" for index in range(10)]
CATEGORIES = [f"category{index}" for index in range(9)]
VALUES = ["low", "middle", "high"]


def write_tables(folder: Path, rows: int) -> None:
    import numpy as np
    import pandas as pd

    random = np.random.default_rng(0)
    numbers = {name: random.normal(100, 20, rows).round(2) for name in NUMBERS}
    categories = {name: pd.Categorical.from_codes(random.integers(0, 3, rows), VALUES) for name in CATEGORIES}
    frame = pd.DataFrame(numbers | categories | {"label": random.integers(0, 2, rows)})
    for size in (rows // 10, rows):
        frame[:size].to_csv(folder / f"{size}.csv", index=False)
        frame[:size].to_parquet(folder / f"{size}.parquet")


def write_oversized(folder: Path) -> dict[str, Path]:
    from fedcore_clients.tables import limits

    names = ",".join([*NUMBERS, *CATEGORIES, "label"]).encode()
    files = {name: folder / name.replace(" ", "-") for name in ("bytes", "bytes in gzip", "rows", "columns")}
    with files["bytes"].open("wb") as file:
        file.truncate(limits.MAX_BYTES + 1)
    files["bytes in gzip"].write_bytes(gzip.compress(b"1,2\n" * 2**22) * (limits.MAX_BYTES // 2**24 + 1))
    files["rows"].write_bytes(names + b"\n" + (b"," * 19 + b"1\n") * (limits.MAX_ROWS + 1))
    files["columns"].write_bytes(names + b",x" * limits.MAX_COLUMNS + b"\n")
    return files


def measure(path: Path) -> tuple[float, float, str | None]:
    """CPU seconds, MiB added to the peak, and the refusal if there is one."""
    import pyarrow.parquet  # noqa: F401  Its import is no part of the reading.

    from fedcore.api import InputError
    from fedcore.trusted import examples
    from fedcore_clients.tabular import Tabular

    columns = {name: {"min": 0, "max": 250} for name in NUMBERS} | {name: {"values": VALUES} for name in CATEGORIES}
    app = Tabular.model_validate({"label": "label", "columns": columns})
    before, start, refusal = peak_mib(), time.process_time(), None
    try:
        examples.split(examples.load(app, path)[0], 0.2, 0, "client")
    except InputError as error:
        refusal = str(error)
    return time.process_time() - start, peak_mib() - before, refusal


def peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help="The larger size; the smaller is a tenth of it.")
    rows = parser.parse_args().rows
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        apart(write_tables, folder, rows)
        for form in ("csv", "parquet"):
            results = []
            for size in (rows // 10, rows):
                seconds, mib, refusal = apart(measure, path := folder / f"{size}.{form}")
                if refusal:
                    sys.exit(refusal)
                results.append((seconds, mib))
                print(f"{form}, {size:,} rows, {path.stat().st_size / 1e6:.0f} MB: {seconds:.2f} s, {mib:.0f} MiB")
            time_ratio, memory_ratio = (large / max(small, 1e-9) for small, large in zip(*results, strict=True))
            print(f"{form}, ten times the rows: {time_ratio:.1f} times the time, {memory_ratio:.1f} times the memory")
        for limit, path in apart(write_oversized, folder).items():
            seconds, mib, refusal = apart(measure, path)
            if "at most" not in (refusal or ""):
                sys.exit(f"Too many {limit} were not refused as such: {refusal}")
            print(f"too many {limit}: refused in {seconds:.2f} s, {mib:.0f} MiB")


if __name__ == "__main__":
    main()
