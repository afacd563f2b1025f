"""Parquet files."""

import numpy as np
import pyarrow as pa  # type: ignore[import-untyped]
import pyarrow.parquet as pq  # type: ignore[import-untyped]

from fedcore.api import InputError
from fedcore_clients.tables.header import locate
from fedcore_clients.tables.limits import check_bytes, check_shape
from fedcore_clients.tables.spelling import spell
from fedcore_clients.tables.table import CellsBuilder, Findings, Request, Table

_BATCH_ROWS = 2**14


def read_parquet(raw: bytes, request: Request) -> Table:
    """Lines count as if the header were line 1, as in the same table saved as CSV."""
    findings = Findings(str(request.path))
    try:
        file = pq.ParquetFile(pa.BufferReader(raw))
        rows, stored = file.metadata.num_rows, file.schema_arrow.names
        positions = locate(stored, request.names, findings, None)
        check_shape(request.path, rows, len(positions))
        groups = map(file.metadata.row_group, range(file.metadata.num_row_groups))
        check_bytes(request.path, sum(group.total_byte_size for group in groups))
        builders = {name: CellsBuilder() for name in positions}
        for batch in file.iter_batches(_BATCH_ROWS, columns=[stored[position] for position in positions.values()]):
            for name, position in positions.items():
                builders[name].extend(_texts(batch.column(stored[position])))
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(f"{request.path}: this Parquet file is damaged ({error}).\nSave or copy it again.") from None
    return Table({name: builder.build() for name, builder in builders.items()}, np.arange(2, rows + 2), findings)


def _texts(column: pa.Array) -> list[str]:
    if pa.types.is_float32(column.type):
        # Widened directly, a stored 0.1 becomes 0.10000000149, which matches no category and exceeds a max of 0.1.
        column = column.cast(pa.string()).cast(pa.float64())
    return [spell(value) for value in column.to_pylist()]
