"""Makes a table of the columns that were asked for, from a file's rows or from its stored columns."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice

import numpy as np

from fedcore_clients.tables.findings import Findings
from fedcore_clients.tables.header import Row, locate
from fedcore_clients.tables.keys import Hashes, hash_column, hashed_columns
from fedcore_clients.tables.limits import check_shape
from fedcore_clients.tables.table import Cells, CellsBuilder, Request, Table

_BATCH_CELLS = 2**12  # Larger batches live long enough to set off the garbage collector's full passes.
_UNUSED_CELLS_HELD = 2**22


def from_rows(
    rows: Iterator[Row], names: Sequence[str], positions: Mapping[str, int], request: Request, findings: Findings
) -> Table:
    """Each row has a cell for each of the header's `names`, up to the last that is not empty."""
    hashed = hashed_columns(names) if request.keys and positions else []
    builders = {position: CellsBuilder() for position in positions.values()}
    unused = {position: CellsBuilder() for position in hashed if position not in builders}
    lines, held = array("q"), 0
    parts: list[Hashes] = []

    def hash_unused() -> None:
        columns = ((names[position], builder.build()) for position, builder in unused.items())
        parts.append(_sum_of_hashes(columns, held))
        unused.update({position: CellsBuilder() for position in unused})

    while positions and (batch := list(islice(rows, max(_BATCH_CELLS // len(names), 64)))):
        lines.extend([line for line, _ in batch])
        check_shape(request.path, len(lines), len(positions))
        texts = list(zip(*[cells for _, cells in batch], strict=False))
        for position, builder in chain(builders.items(), unused.items()):
            builder.extend(texts[position])
        held += len(batch)
        if held * len(unused) > _UNUSED_CELLS_HELD:
            hash_unused()
            held = 0
    hash_unused()
    built = {position: builder.build() for position, builder in builders.items()}
    used = ((names[position], built[position]) for position in hashed if position in built)
    keys = np.concatenate(parts) + _sum_of_hashes(used, len(lines)) if request.keys else None
    return Table({name: built[at] for name, at in positions.items()}, np.array(lines, np.int64), findings, keys=keys)


def from_columns(
    names: Sequence[str], rows: int, read: Callable[[list[int]], Iterable[Cells]], request: Request
) -> Table:
    """`read` gives the columns at some positions. Lines count as in the same table saved as CSV."""
    findings = Findings(str(request.path))
    positions = locate(names, request, findings, None)
    check_shape(request.path, rows, len(positions))
    used, hashed = set(positions.values()), set(hashed_columns(names) if request.keys else ())
    wanted = sorted(used | hashed)
    keys, built = np.zeros(rows, np.uint64), {}
    for position, cells in zip(wanted, read(wanted), strict=True):
        if len(cells.codes) != rows:
            raise ValueError("its columns are not as long as it says")
        if position in hashed:
            keys += hash_column(names[position], cells)
        if position in used:
            built[position] = cells
    columns = {name: built[position] for name, position in positions.items()}
    return Table(columns, np.arange(2, rows + 2), findings, keys=keys if request.keys else None)


def _sum_of_hashes(columns: Iterable[tuple[str, Cells]], rows: int) -> Hashes:
    return sum((hash_column(name, cells) for name, cells in columns), np.zeros(rows, np.uint64))
