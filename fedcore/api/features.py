"""What a client app says of its inputs, for algorithms that work on them directly."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Feature:
    """One column of the inputs: a number, or the index of one of `values`. A missing cell is NaN."""

    range: tuple[float, float] | None = None
    """The agreed lowest and highest number, if the job gives them."""
    values: tuple[str, ...] | None = None
