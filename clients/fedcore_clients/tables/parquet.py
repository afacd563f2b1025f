"""Parquet files."""

import numpy as np
import pyarrow as pa  # type: ignore[import-untyped]
import pyarrow.parquet as pq  # type: ignore[import-untyped]

from fedcore.api import InputError
from fedcore_clients.tables.findings import Findings
from fedcore_clients.tables.header import locate
from fedcore_clients.tables.limits import check_bytes, check_shape
from fedcore_clients.tables.spelling import spell
from fedcore_clients.tables.table import Cells, Request, Table


def read_parquet(raw: bytes, request: Request) -> Table:
    """Lines count as if the header were line 1, as in the same table saved as CSV."""
    findings = Findings(str(request.path))
    try:
        file = pq.ParquetFile(pa.BufferReader(raw))
        rows, stored = file.metadata.num_rows, file.schema_arrow.names
        positions = locate(stored, request, findings, None)
        check_shape(request.path, rows, len(positions))
        groups = map(file.metadata.row_group, range(file.metadata.num_row_groups))
        check_bytes(request.path, sum(group.total_byte_size for group in groups))
        columns = {name: _cells(file.read([stored[position]]).column(0)) for name, position in positions.items()}
        if rows < 0 or any(len(cells.codes) != rows for cells in columns.values()):
            raise ValueError("its columns are not as long as it says")
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(f"{request.path}: this Parquet file is damaged ({error}).\nSave or copy it again.") from None
    return Table(columns, np.arange(2, rows + 2), findings)


def _cells(stored: pa.ChunkedArray) -> Cells:
    if pa.types.is_dictionary(stored.type):
        stored = stored.cast(stored.type.value_type)
    if pa.types.is_nested(stored.type) or pa.types.is_null(stored.type):
        stored = pa.chunked_array([[spell(value) for value in stored.to_pylist()]], pa.string())
    encoded = stored.combine_chunks().dictionary_encode(null_encoding="encode")
    distinct = encoded.dictionary
    if pa.types.is_float32(distinct.type):
        # Widened directly, a stored 0.1 becomes 0.10000000149, which matches no category and exceeds a max of 0.1.
        distinct = distinct.cast(pa.string()).cast(pa.float64())
    texts = np.array([spell(value) for value in distinct.to_pylist()], dtype=np.dtypes.StringDType())
    return Cells(texts, encoded.indices.to_numpy())
