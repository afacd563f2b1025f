"""The table `[simulation.devices]`."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, ValidationInfo, model_validator

from fedcore.api.options import Options, mistakes

_SMALLEST, _LARGEST = 1e-6, 1e12


def _number_or_range(given: Any, info: ValidationInfo) -> Any:
    """Pydantic would complain twice, once for each form."""
    is_range = isinstance(given, list | tuple)
    ends = list(given) if is_range else [given, given]
    if len(ends) != 2 or not all(isinstance(end, int | float) and not isinstance(end, bool) for end in ends):
        raise ValueError("must be a number, or a range of two, as in [10, 100].")
    if info.field_name == "latency" and given == 0:
        return given
    if not all(_SMALLEST <= end <= _LARGEST for end in ends):
        raise ValueError(f"must be between {_SMALLEST:g} and {_LARGEST:g}.")
    if ends[0] > ends[1]:
        raise ValueError(f"must have its smaller end first. Write [{ends[1]:g}, {ends[0]:g}].")
    return given


Spread = Annotated[float | tuple[float, float], BeforeValidator(_number_or_range)]


class Devices(Options):
    """The simulated clients' machines, on a virtual clock. From a range such as `[10, 100]`, each draws its own."""

    speed: Spread = Field((100, 1000), description="Examples that a device trains on in a second.")
    upload: Spread = Field(20, description="Megabits a second, from a device to the server.")
    download: Spread = Field(100, description="Megabits a second, from the server to a device.")
    latency: Spread = Field(0.02, description="Seconds that any message takes on top of that, each way.")
    memory: Spread | None = Field(None, description="A device's own limit in megabytes, which `[blocks]` keeps to.")
    availability: float = Field(1.0, gt=0, le=1, description="The share of the time that a device is on.")
    stay: float = Field(3600, ge=1, description="For `availability`: the seconds that a device stays on, on average.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.availability == 1 and self.stay != type(self).model_fields["stay"].default:
            raise mistakes({"stay": "has no effect here. Remove it, or set simulation.devices.availability = 0.8."})
        return self
