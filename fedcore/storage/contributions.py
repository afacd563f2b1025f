"""Who contributed to a run, from its history."""

import csv
import io
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from fedcore.storage.spreadsheets import as_text

FILE = "contributors.csv"


class Contribution(NamedTuple):
    client: str
    rounds_counted: int
    first_round: int | None
    last_round: int | None
    times_left_out: int


class Contributions:
    def __init__(self, history: Iterable[dict[str, Any]] = ()) -> None:
        self.rounds: Counter[str] = Counter()
        self._left_out: Counter[str] = Counter()
        self._first: dict[str, int] = {}
        self._last: dict[str, int] = {}
        for line in history:
            self.add(line["round"], line.get("contributors", ()), line.get("left_out", ()))

    def add(self, round: int, contributors: Collection[str], left_out: Collection[str]) -> None:
        """Takes the rounds in order."""
        self.rounds.update(iter(contributors))
        self._left_out.update(iter(left_out))
        for name in contributors:
            self._first.setdefault(name, round)
            self._last[name] = round

    def table(self) -> list[Contribution]:
        """Those who gave the most come first."""
        names = sorted(self.rounds.keys() | self._left_out.keys(), key=lambda name: (-self.rounds[name], name))
        return [
            Contribution(name, self.rounds[name], self._first.get(name), self._last.get(name), self._left_out[name])
            for name in names
        ]

    def as_csv(self) -> str:
        text = io.StringIO()
        rows = ((as_text(client), *figures) for client, *figures in self.table())
        csv.writer(text).writerows([Contribution._fields, *rows])
        return text.getvalue()
