"""Private. Reads tables as people save them. It knows nothing of models."""

from fedcore_clients.tables.columns import ColumnReader
from fedcore_clients.tables.files import read_table
from fedcore_clients.tables.findings import Findings
from fedcore_clients.tables.options import Column, Reading, Value
from fedcore_clients.tables.spelling import natural_order, quote, spell
from fedcore_clients.tables.table import Table
from fedcore_clients.tables.vocabulary import Vocabulary

__all__ = [
    "Column",
    "ColumnReader",
    "Findings",
    "Reading",
    "Table",
    "Value",
    "Vocabulary",
    "natural_order",
    "quote",
    "read_table",
    "spell",
]
