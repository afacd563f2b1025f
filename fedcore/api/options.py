"""The base of every table in a job file."""

from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, get_args

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError, ValidationInfo, model_validator
from pydantic_core import InitErrorDetails, PydanticCustomError

UNKNOWN_KEY = "unknown key."


class Options(BaseModel):
    """A frozen set of job options that answers an unknown key with the nearest known one."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, given: Any) -> Any:
        if isinstance(given, dict):
            known = {field.alias or name: field.annotation for name, field in cls.model_fields.items()}
            problems = {key: f"{UNKNOWN_KEY} {suggest(str(key), known)}" for key in given if key not in known}
            # Pydantic would read `epsilon = true` as 1.
            for key, value in given.items():
                if isinstance(value, bool) and _is_number(known.get(key)):
                    problems[key] = f"{str(value).lower()} will not do. It must be a number."
            if problems:
                raise mistakes(problems)
        return given


def _beside_the_job(path: Path, info: ValidationInfo) -> Path:
    folder: Path | None = (info.context or {}).get("folder", Path())
    if folder is None:
        raise ValueError("a server's job cannot name a path on a client. Remove it.")
    return (folder / path.expanduser()).resolve()


JobPath = Annotated[Path, AfterValidator(_beside_the_job)]


def is_changed(table: Options, key: str) -> bool:
    return bool(getattr(table, key) != type(table).model_fields[key].default)


def overrides(plugin: Options, hook: str) -> bool:
    """Whether the plugin has a hook of its own, in place of the default of its kind of plugin."""
    return sum(hook in vars(kind) for kind in type(plugin).__mro__) > 1


def _is_number(annotation: Any) -> bool:
    return [kind for kind in get_args(annotation) or [annotation] if kind is not type(None)] in ([int], [float])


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
