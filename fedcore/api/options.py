"""The base of every table in a job file."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import InitErrorDetails, PydanticCustomError


class Options(BaseModel):
    """A frozen set of job options that answers an unknown key with the nearest known one."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        if isinstance(given, dict):
            known = [field.alias or name for name, field in cls.model_fields.items()]
            unknown = {key: f"unknown key. {suggest(str(key), known)}" for key in given if key not in known}
            if unknown:
                raise mistakes(unknown)
        return given


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known word, or lists them all."""
    by_lower = {choice.lower(): choice for choice in known}
    if nearest := get_close_matches(word.lower(), by_lower, n=1):
        return f'Did you mean "{by_lower[nearest[0]]}"?'
    return f"Choose from: {', '.join(sorted(by_lower.values()))}." if by_lower else "There are no options here."


def mistakes(problems: dict[str, str]) -> ValidationError:
    """An error to raise from a validator, with each problem placed at its dotted key."""
    details = [
        InitErrorDetails(
            type=PydanticCustomError("mistake", "{problem}", {"problem": problem}),
            loc=tuple(str(key).split(".")),
            input=None,
        )
        for key, problem in problems.items()
    ]
    return ValidationError.from_exception_data("options", details)
