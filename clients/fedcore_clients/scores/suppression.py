"""Which of a table's counts to hide, so that neither they nor the totals show a small one."""

from collections.abc import Sequence
from itertools import accumulate, product

HIDDEN = "*"


def is_small(count: float, min_cell: int) -> bool:
    return 0 < count < min_cell


def fewest(patients: Sequence[int], repeats: int) -> int:
    """The fewest patients that several cells can hold between them. `repeats` rows are not their patient's first."""
    return max(sum(patients) - repeats, *patients, 0)


def hidden(counts: Sequence[Sequence[int]], min_cell: int, already: Sequence[int] = (), repeats: int = 0) -> set[int]:
    """The bins to hide in every group. `counts` has a row of patients for each group, whose total is shown.

    A lone hidden count is the total less the rest. So two bins or more are hidden, and in each group they add up to 0,
    or to at least `min_cell`. Zeros are shown, so the sum must also be more than one for each bin.
    The last bin counts missing cells, and is the last resort.
    """
    totals = [sum(column) for column in zip(*counts, strict=True)]
    chosen = {*already, *(place for group in counts for place, count in enumerate(group) if is_small(count, min_cell))}
    while chosen:
        sums = [fewest([group[place] for place in chosen], repeats) for group in counts]
        short = [group for group, total in zip(counts, sums, strict=True) if is_small(total, min_cell)]
        if not short and len(chosen) > 1 and sum(sums) > len(chosen):
            break
        spare = [place for place, count in enumerate(short[0] if short else totals) if count and place not in chosen]
        if not spare:
            break
        # By place, and not by size: knowing that the smallest was taken could pin it, and so the small count too.
        spare = [place for place in spare if place < len(totals) - 1] or spare
        chosen.add(min(spare, key=lambda place: min(abs(place - other) for other in chosen)))
    return chosen


def hidden_in_confusion(counts: Sequence[Sequence[int]], min_cell: int, repeats: int = 0) -> set[tuple[int, int]]:
    """The cells to hide. Table 1 gives each row's total, and accuracy the diagonal's.

    A class's mistakes cover for one another. If they are too few for that, the totals tie each row to all the others.
    """
    places = range(len(counts))
    chosen = set()
    for row, own in enumerate(counts):
        others = [column for column in places if column != row]
        mistakes = [own[column] for column in others]
        if is_small(own[row], min_cell) or is_small(fewest(mistakes, repeats), min_cell):
            return set(product(places, places))
        chosen |= {(row, others[place]) for place in hidden([mistakes], min_cell, repeats=repeats)}
    return chosen


def cuts(classes: Sequence[Sequence[float]], least: Sequence[float]) -> list[int]:
    """Where ordered bins may be divided, so that each part has no rows of a class, or that class's `least` or more."""
    running = list(zip(*(accumulate(counts, initial=0.0) for counts in classes), strict=True))

    def is_clear(start: int, end: int) -> bool:
        return not any(0 < b - a < each for a, b, each in zip(running[start], running[end], least, strict=True))

    places = [0]
    for place in range(1, len(running) - 1):
        if is_clear(places[-1], place) and is_clear(place, -1):
            places.append(place)
    return [*places, len(running) - 1]


def legend(min_cell: int) -> str:
    return (
        f"{HIDDEN} hides a count of 1 to {min_cell - 1} patients, or a figure that would give one away. "
        "To show them, set stats.min_cell = 0."
    )
