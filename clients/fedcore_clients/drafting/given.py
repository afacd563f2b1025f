"""The options that steer a draft. The rest pass through, and are checked with the finished job."""

from typing import Any, Literal

from pydantic import ConfigDict, Field, model_validator

from fedcore.api import Options
from fedcore_clients.drafting.profile import MIN_CELL
from fedcore_clients.tables import Column, Reading, Value


class _Known(Options):
    model_config = ConfigDict(extra="ignore")

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, given: Any) -> Any:
        return given


class App(_Known):
    label: str = Field(min_length=1)
    objective: Literal["binary", "multiclass", "regression", "count", "survival"] | None = None
    event: Value | None = None
    """From `--event`. It orders the label's values, and is no option of the job."""
    time: str | None = None
    exposure: str | None = None
    patient: str | None = None
    missing: tuple[Value, ...] = ()
    columns: dict[str, Column] = Field({})
    where: str | None = None
    derive: dict[str, str] = Field({})
    reading: Reading = Reading()

    @property
    def outcomes(self) -> list[str]:
        return [name for name in (self.label, self.time, self.exposure) if name]


class _Algorithm(_Known):
    name: str = "sgd"


class _Simulation(_Known):
    split_by: str | None = None


class _Stats(_Known):
    min_cell: int = Field(MIN_CELL, ge=0)


class Given(_Known):
    app: App
    algorithm: _Algorithm = _Algorithm()
    simulation: _Simulation = _Simulation()
    stats: _Stats = _Stats()

    @property
    def is_sgd(self) -> bool:
        return self.algorithm.name == _Algorithm().name
