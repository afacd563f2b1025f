"""The columns of Table 1: which rows each describes, and what becomes of rows with no group."""

from collections.abc import Sequence
from dataclasses import dataclass

from fedcore_clients.scores.suppression import is_small

ALL = "All"
MOST_GROUPS = 40
_HEADING_ROOM = 48


@dataclass(frozen=True)
class Groups:
    """In each list, all the table's rows come first and then each group."""

    members: Sequence[Sequence[int]]
    """The places, in the sums, of the groups that each adds up."""
    sizes: Sequence[float]
    by: str | None = None
    names: Sequence[str] = ()
    left_out: float | None = None
    """How many rows have no group, if they are left out."""
    note: str = ""

    @classmethod
    def whole(cls, rows: Sequence[float], note: str = "") -> "Groups":
        return cls([range(len(rows))], [sum(rows)], note=note)

    @classmethod
    def of(
        cls, by: str, names: Sequence[str], rows: Sequence[float], patients: Sequence[float], min_cell: int
    ) -> "Groups":
        """`rows` and `patients` have a count for each name, and one more if the column can be missing."""
        last = len(names)
        if any(is_small(count, min_cell) for count in patients[:last]) or (min_cell and not any(rows[:last])):
            return cls.whole(rows, f"Nothing is shown by {by}, because a group is too small.")
        names, members, note = list(names), [[place] for place in range(last)], ""
        if is_small(sum(patients[last:]), min_cell):
            # Were they left out, the run's count of rows would give their number away.
            largest = max(range(last), key=rows.__getitem__)
            names[largest] += " or missing"
            members[largest].append(last)
            note = f"The few rows with no {by} are counted in the largest group, which hides their number."
        members.insert(0, [place for each in members for place in each])
        left_out = rows[last] if len(rows) > len(members[0]) else None
        return cls(members, [sum(rows[place] for place in each) for each in members], by, names, left_out, note)

    @property
    def headings(self) -> list[str]:
        # Long headings would squeeze the figures off a page.
        named = [f"{self.by} = {name}" for name in self.names]
        return [ALL, *(named if sum(map(len, named)) <= _HEADING_ROOM else self.names)]

    def title(self, subject: str) -> str:
        return f"{subject}, by {self.by}" if self.by else subject
