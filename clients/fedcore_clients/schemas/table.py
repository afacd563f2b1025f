"""The schema of a table."""

from fedcore.api import Schema


class TableSchema(Schema):
    kind: str = "table"
