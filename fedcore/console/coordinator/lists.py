"""Long lists, a page at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar
from urllib.parse import urlencode

from fedcore.console.web import Visit

T = TypeVar("T")

PAGE_LENGTH = 100


@dataclass(frozen=True)
class Paged(Generic[T]):
    rows: Sequence[T]
    number: int
    count: int
    before: str | None
    after: str | None
    """The addresses of the neighbouring pages."""


def paged(rows: Sequence[T], visit: Visit) -> Paged[T]:
    asked, count = visit.query.get("page", "")[:9], max(-(-len(rows) // PAGE_LENGTH), 1)
    number = min(max(int(asked), 1), count) if asked.isdecimal() else 1
    before, after = (
        "?" + urlencode({**visit.query, "page": other}) if 1 <= other <= count else None
        for other in (number - 1, number + 1)
    )
    return Paged(rows[(number - 1) * PAGE_LENGTH : number * PAGE_LENGTH], number, count, before, after)
