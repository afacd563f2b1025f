"""The schema plugin: what a client's owner says that their data is. No job can see or change it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from fedcore.api.options import Options


class Schema(Options):
    """Fields are the keys of a client's `schema.toml`. This base is for data that only its client app can read."""

    format: Literal[1] = Field(1, description="The version of this file's format.")
    kind: str = Field("other", description="The kind of data, which decides the other keys.")

    @classmethod
    def recognises(cls, path: Path) -> bool:
        """Whether the data seems to be of this kind. Kinds are asked in order of name, and the first has it."""
        return False

    @classmethod
    def draft(cls, path: Path, given: Mapping[str, Any]) -> tuple[str, Sequence[str]]:
        """The file's text after `format` and `kind`, which keeps the keys in `given`, and notes for the owner."""
        return "", ["fedcore cannot read this data itself, so its client app decides what a record is."]

    def check(self, path: Path) -> None:
        """Raises `InputError` if the data as a whole no longer fits. The server is told, so no one row may cause it."""

    def unit(self) -> str:
        """What ε protects one of. A ledger refuses to add up charges for different ones, so the words never change."""
        return "record"

    def groups_examples(self) -> bool:
        """Whether a unit can have several examples, so that a client app must give `Data.units`."""
        return False

    def column_names(self) -> Sequence[str] | None:
        """The columns that an app may read, the patient's included; None if the data has no columns."""
        return None
