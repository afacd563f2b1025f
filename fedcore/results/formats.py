"""A statistical model's exhibits as they are stored. A plugin's, a file's and a server's are checked alike."""

import math
from itertools import pairwise
from typing import Annotated, Any, Literal, Self, SupportsFloat

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, FiniteFloat, PlainSerializer, model_validator

_INFINITE = ("inf", "-inf")
"""JSON has no number for an interval's open end."""


def _number(value: Any) -> float | None:
    if value is None:
        return None
    if not (value in _INFINITE if isinstance(value, str) else isinstance(value, SupportsFloat)):
        raise ValueError("Input should be a number")
    try:
        number = float(value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        raise ValueError("Input should be one number") from None
    return None if math.isnan(number) else number


def _finite(value: Any) -> float | None:
    return None if (number := _number(value)) is None or math.isinf(number) else number


def _stored(value: float | None) -> float | str | None:
    return str(value) if value and math.isinf(value) else value


Finite = Annotated[float | None, BeforeValidator(_finite)]
Bound = Annotated[float | None, BeforeValidator(_number), PlainSerializer(_stored)]
Time = Annotated[FiniteFloat, BeforeValidator(_number)]
AtRisk = Annotated[int | str, BeforeValidator(lambda count: count if isinstance(count, str | int) else _number(count))]


class _Stored(BaseModel):
    model_config = ConfigDict(from_attributes=True, frozen=True)


class Estimate(_Stored):
    term: str
    estimate: Finite = None
    std_error: Bound = None
    conf_low: Bound = None
    conf_high: Bound = None
    p_value: Finite = None

    @model_validator(mode="after")
    def _make_sense(self) -> Self:
        if self.conf_low is not None and self.conf_high is not None and self.conf_low > self.conf_high:
            raise ValueError("conf_low is above conf_high")
        if self.p_value is not None and not 0 <= self.p_value <= 1:
            raise ValueError("p_value is not between 0 and 1")
        return self


class Estimates(_Stored):
    kind: Literal["estimates"] = "estimates"
    title: str
    rows: list[Estimate]
    ratio: str | None = None
    note: str = ""


class Group(_Stored):
    name: str
    times: list[Time]
    survival: list[Finite]
    low: list[Finite]
    high: list[Finite]
    at_risk: list[AtRisk]

    @model_validator(mode="after")
    def _line_up(self) -> Self:
        if len({len(self.times), len(self.survival), len(self.low), len(self.high)}) > 1:
            raise ValueError("times, survival, low and high differ in length")
        if any(later < earlier for earlier, later in pairwise(self.times)):
            raise ValueError("times are not in order")
        return self


class SurvivalCurves(_Stored):
    kind: Literal["survival"] = "survival"
    title: str
    x_label: str
    ticks: list[Time]
    groups: list[Group] = Field(min_length=1)
    note: str = ""

    @model_validator(mode="after")
    def _line_up(self) -> Self:
        if any(len(group.at_risk) not in (0, len(self.ticks)) for group in self.groups):
            raise ValueError("a group's at_risk does not have a count for each of the ticks")
        return self


class Methods(_Stored):
    kind: Literal["methods"] = "methods"
    text: str
