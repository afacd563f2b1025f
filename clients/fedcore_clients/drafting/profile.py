"""Tells from a column's name and cells what kind of thing it holds."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fedcore_clients.drafting import names
from fedcore_clients.tables import Value, natural_order, spell
from fedcore_clients.tables.limits import MAX_NUMBER
from fedcore_clients.tables.numerals import TwoWays, parse
from fedcore_clients.tables.spelling import BEYOND_A_LIMIT, NO_YES, is_usual_mark, key, tidy
from fedcore_clients.tables.table import Cells

MIN_CELL = 5
"""Unless the job sets `stats.min_cell`."""

_MOST_CODES, _LARGEST_CODE = 8, 12
_FEW_VALUES, _MOST_VALUES, _LONGEST_VALUE = 12, 100, 60
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = re.compile(
    rf"(\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](\d{{4}}|\d\d)|(19|20)\d\d[-/]\d\d|\d\d?:\d\d(:\d\d)?"
    rf"|(\d\d?[- ]?)?{_MONTH}[- ]?\d\d?(,? ?\d{{2,4}})?)([ t:].*)?"
    r"|(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])"
)
_MARK = re.compile(
    r"[\[(]?(not[ _](available|applicable|done|recorded|reported|evaluated|assessed|measured|known|tested|collected)"
    r"|no data|unavailable|unknown|unk|n\.d\.?|n/d|pending|discrepancy|'--"
    r"|k\. ?a\.?|unbekannt|inconnu|desconocido)[\])]?"
)
_WITH_UNIT = re.compile(r"[<>≤≥$€£]? ?-?\d[\d., ]*([^\d\s]{1,10}2?)?")


class Kind(Enum):
    NUMBER = auto()
    CATEGORY = auto()
    EMPTY = auto()
    CONSTANT = auto()
    DATE = auto()
    IDENTIFIER = auto()
    WITH_UNITS = auto()
    TEXT = auto()
    SCATTERED = auto()


@dataclass(frozen=True)
class Profile:
    """A column's distinct values, however each is spelled."""

    name: str
    keys: list[str]
    spellings: list[str]
    """The commonest spelling of each value."""
    rows: NDArray[np.intp]
    """Each row's value, as an index; -1 if it is missing."""
    counts: NDArray[np.intp]
    people: NDArray[np.intp]
    """How many people have each value."""
    numbers: NDArray[np.float64]
    """Each value as a number, good enough to tell the column's kind; NaN if it is text."""
    patients: NDArray[np.intp]
    """Each row's patient, as an index."""
    min_cell: int
    """A value that fewer patients have is not written into a job."""
    marks: Mapping[str, int] = field(default_factory=dict)
    """Words for "unknown" that a job would have to declare, and how many patients have each. They are no values."""

    @property
    def filled(self) -> int:
        return int(self.counts.sum())

    @property
    def repeats(self) -> bool:
        return len(self.keys) < self.filled

    @property
    def is_numeric(self) -> bool:
        return bool(self.counts[~np.isnan(self.numbers)].sum() >= 0.8 * self.filled)

    @property
    def is_no_yes(self) -> bool:
        return any(set(self.keys) == set(pair) for pair in zip(*NO_YES, strict=True))

    def are_codes(self, most: int) -> bool:
        """Whether the numbers are a few small whole ones."""
        numbers = self.numbers[~np.isnan(self.numbers)]
        return len(numbers) <= most and bool(((numbers % 1 == 0) & (abs(numbers) <= _LARGEST_CODE)).all())

    def common(self) -> list[int]:
        """The values that may be published, in natural order."""
        indices = {self.keys[index]: int(index) for index in np.flatnonzero(self.people >= self.min_cell)}
        return [indices[folded] for folded in natural_order(indices)]

    def beyond_a_limit(self) -> NDArray[np.bool_]:
        """Which values are results such as <5."""
        return np.array([BEYOND_A_LIMIT.match(text) is not None for text in self.spellings], np.bool_)

    def is_shared(self, values: NDArray[np.bool_]) -> bool:
        """Whether `min_cell` patients have one or another of these values."""
        return len(np.unique(self.patients[np.isin(self.rows, np.flatnonzero(values))])) >= self.min_cell

    def only(self, values: NDArray[np.bool_]) -> Self:
        """With the other values as missing."""
        kept = np.flatnonzero(values)
        indices = np.full(len(self.keys) + 1, -1)
        indices[kept] = np.arange(len(kept))
        return replace(
            self,
            keys=[self.keys[index] for index in kept],
            spellings=[self.spellings[index] for index in kept],
            rows=indices[self.rows],
            counts=self.counts[kept],
            people=self.people[kept],
            numbers=self.numbers[kept],
        )

    def without_strays(self, leaving: int = 0) -> Self:
        """Without its rare values, if under `min_cell` patients have them all and `leaving` other values remain."""
        rare = self.people < self.min_cell
        return self if self.is_shared(rare) or np.count_nonzero(~rare) < leaving else self.only(~rare)

    def value(self, index: int) -> Value:
        text = self.spellings[index]
        return int(self.keys[index]) if re.fullmatch(r"-?(0|[1-9][0-9]{0,14})([.,]0{1,2})?", text) else text


def profile(
    name: str, cells: Cells, missing: Sequence[Value], patients: NDArray[np.intp] | None, min_cell: int = MIN_CELL
) -> Profile:
    marks, counts = {key(spell(mark)) for mark in missing}, cells.counts()
    texts = {code: tidy(text) for code, text in cells.used()}
    present = {code: text for code, text in texts.items() if not is_usual_mark(text)}
    # Beside "mild" and "severe", "none" is an answer, and so is "-" beside "+".
    answers = {"-"} if "+" in present.values() else set()
    if not any(parse(text) or text.casefold() in NO_YES[0] + NO_YES[1] for text in present.values()):
        answers |= {"none", "nil"}
    present |= {code: text for code, text in texts.items() if present and text.casefold() in answers}

    indices: dict[str, int] = {}
    values, tally = np.full(len(cells.texts), -1), Counter[tuple[int, str]]()
    for code, text in present.items():
        if (folded := key(text)) not in marks:
            values[code] = index = indices.setdefault(folded, len(indices))
            tally[index, text] += int(counts[code])
    commonest = {index: text for (index, text), _ in sorted(tally.items(), key=lambda item: (item[1], item[0][1]))}
    spellings, rows = [commonest[index] for index in range(len(indices))], values[cells.codes]
    held = people = rows[rows >= 0]
    if patients is not None:
        people = np.unique(np.stack([held, patients[rows >= 0]]), axis=1)[0]
    rows_of, people_of = (np.bincount(each, minlength=len(indices)) for each in (held, people))
    numbers = np.array(list(map(_number, spellings))).clip(-MAX_NUMBER, MAX_NUMBER)  # "1e999" reads as infinity.
    owners = np.arange(len(rows)) if patients is None else patients
    return _without_marks(Profile(name, list(indices), spellings, rows, rows_of, people_of, numbers, owners, min_cell))


def _without_marks(column: Profile) -> Profile:
    marked = np.array([_MARK.fullmatch(folded) is not None for folded in column.keys], np.bool_)
    # Beside "done" alone, "not done" is an answer.
    if not marked.any() or np.count_nonzero(~marked) == 1:
        return column
    marks = {column.spellings[index]: int(column.people[index]) for index in np.flatnonzero(marked)}
    return replace(column.only(~marked), marks=marks)


def kind_of(column: Profile) -> Kind:
    distinct = len(column.keys)
    if distinct < 2:
        return Kind.CONSTANT if distinct else Kind.EMPTY
    if column.is_no_yes:
        return Kind.CATEGORY
    dates = [_DATE.fullmatch(folded) is not None for folded in column.keys]
    if column.counts[dates].sum() >= (0.95 if column.is_numeric else 0.5) * column.filled:
        return Kind.DATE
    if names.names_a_date(column.name):
        return Kind.DATE
    if names.names_a_person(column.name) or names.names_a_contact(column.name):
        return Kind.IDENTIFIER
    if names.names_a_key(column.name):
        return Kind.CATEGORY if distinct <= 30 and _is_category(column) else Kind.IDENTIFIER
    if column.is_numeric:
        if _are_serial_numbers(column):
            return Kind.IDENTIFIER
        coded = column.are_codes(_MOST_CODES) and not names.names_an_amount(column.name)
        return Kind.CATEGORY if coded and _is_category(column) else Kind.NUMBER
    if _is_category(column):
        return Kind.CATEGORY
    if all(_WITH_UNIT.fullmatch(text) or parse(text) for text in column.spellings):
        return Kind.WITH_UNITS
    spaced = sum(" " in text for text in column.spellings) > distinct / 2
    if not spaced and distinct > max(0.9 * column.filled, _FEW_VALUES):
        return Kind.IDENTIFIER
    return Kind.TEXT if spaced and distinct > _FEW_VALUES else Kind.SCATTERED


def _is_category(column: Profile) -> bool:
    common = column.common()
    covered = column.counts[common].sum() / column.filled
    short = all(len(column.spellings[index]) <= _LONGEST_VALUE for index in common)
    return 2 <= len(common) <= _MOST_VALUES and short and covered >= (0.5 if len(column.keys) <= _FEW_VALUES else 0.9)


def _are_serial_numbers(column: Profile) -> bool:
    numbers = column.numbers[~np.isnan(column.numbers)]
    low, high = numbers.min(), numbers.max()
    if max(-low, high) >= MAX_NUMBER / 10:
        return True
    if (numbers % 1).any() or len(numbers) < 10:
        return False
    # Measurements collide and thin out; a counter does neither, and an account number has a fixed length.
    unique = len(numbers) >= 0.98 * column.filled
    counter = high - low < 1.2 * len(numbers) or (len(numbers) >= 20 and bool((np.diff(numbers) > 0).all()))
    fixed_length = low >= 1e6 and len(f"{low:.0f}") == len(f"{high:.0f}") and bool((numbers % 10).any())
    padded = sum(re.fullmatch(r"0[0-9]{3,}", text) is not None for text in column.spellings) > len(numbers) / 2
    return bool(unique and counter) or fixed_length or padded


def _number(text: str) -> float:
    parsed = parse(text)
    return np.nan if parsed is None else parsed.as_decimal if isinstance(parsed, TwoWays) else parsed[0]
