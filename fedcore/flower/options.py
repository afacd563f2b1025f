"""The settings that a job hands to a Flower client. They are bounded, because its owner is shown them whole."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from fedcore.api.errors import InputError
from fedcore.api.options import Options
from fedcore.flower.project import flatten

MOST_KEYS, LONGEST = 50, 200


def _flat_and_short(given: Any) -> Any:
    if not isinstance(given, dict):
        return given
    try:
        config = flatten(given, "this table")
    except InputError as error:
        raise ValueError(" ".join(str(error).split("\n"))) from None
    if len(config) > MOST_KEYS or any(len(str(each)) > LONGEST for pair in config.items() for each in pair):
        raise ValueError(f"has at most {MOST_KEYS} keys, and {LONGEST} characters in a key or value. Shorten it.")
    return config


Settings = Annotated[dict[str, bool | int | float | str], BeforeValidator(_flat_and_short)]
Name = Annotated[str, Field(max_length=LONGEST)]


class FirstMessage(Options):
    """What the ServerApp's first training message held besides the model. fedcore fills this in."""

    project: Name = Field(description="The project's name and version, which each client's copy must have.")
    kind: str = Field(pattern=r"^train(\.[A-Za-z_]\w*)?$", max_length=LONGEST, description="The message's type.")
    arrays_key: Name = Field(description="The key of its ArrayRecord.")
    config_key: Name = Field(description="The key of its ConfigRecord.")
    config: Settings = Field(description="Its ConfigRecord.")
