"""The schema of a text file."""

from fedcore.api import Schema


class TextSchema(Schema):
    kind: str = "text"
