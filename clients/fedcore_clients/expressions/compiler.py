"""Works out what each part of a tree is, and turns trees into one flat list of steps.

A column has no kind of its own: it is read as whatever its place in the expression needs.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from enum import Enum
from itertools import pairwise
from typing import Any, NamedTuple

from fedcore_clients.expressions.syntax import Node
from fedcore_clients.tables.dates import day_number
from fedcore_clients.tables.spelling import NO_YES, key, quote

_ISO_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")
_CONDITIONS = ("truth", "compare", "in", "and", "or", "not", "missing")
_EXTREMES = ("min", "max")


class Kind(Enum):
    """Where the parts of a comparison differ, the first of their kinds is the one that it needs."""

    NUMBER = "a number"
    TRUTH = "true or false"
    TEXT = "text"
    DATE = "a date"


_CURES = {
    Kind.NUMBER: "Write a number without quotes, and use days(start, end) for dates.",
    Kind.TRUTH: "Compare it with something, as in x > 0.",
    Kind.TEXT: "Use numbers or text throughout.",
    Kind.DATE: "Name a column of dates, or write a day of the calendar as '2020-01-31'.",
}


class Step(NamedTuple):
    op: str
    args: tuple[int, ...] = ()
    """The places of earlier steps."""
    value: Any = None


class Mention(NamedTuple):
    """A text constant that something is compared with."""

    constant: Node
    subject: Node
    subject_step: int


class Compiler:
    """`hints` say what some columns hold where an expression does not, and `words` which values the job names."""

    def __init__(self, hints: Mapping[str, Kind], words: Mapping[str, Iterable[str]]) -> None:
        self.steps: dict[Step, int] = {}
        self.origins: dict[int, Node] = {}
        self.mentions: dict[int, Mention] = {}
        self.words: defaultdict[str, dict[str, None]] = defaultdict(dict)
        """The text constants that each column is compared with."""
        self._hints = hints
        self._twins = {name: _twins(each) for name, each in words.items()}
        self._emitted: dict[tuple[Node, Kind], int] = {}
        self._leaves: dict[Node, frozenset[Node]] = {}

    def add(self, op: str, *args: int, value: Any = None) -> int:
        return self.steps.setdefault(Step(op, args, value), len(self.steps))

    def emit(self, node: Node, wanted: Kind) -> int:
        """Each node is done once, since a derived column may be read many times by one that is read many times."""
        if (node, wanted) not in self._emitted:
            self._emitted[node, wanted] = step = self._emit(node, wanted)
            self.origins.setdefault(step, node)
        return self._emitted[node, wanted]

    def kind(self, *nodes: Node, ordered: bool = False) -> Kind:
        """The kind as which these can be compared."""
        leaves = frozenset().union(*map(self.leaves, nodes))
        ordered = ordered or any(leaf.op in _EXTREMES for leaf in leaves)
        hints = {self._hints.get(leaf.value) for leaf in leaves if leaf.op == "column"}
        stated = set(map(_own_kind, leaves))
        kind = next((kind for kind in Kind if kind in stated), None)
        kind = kind or next((kind for kind in (Kind.DATE, Kind.NUMBER) if kind in hints), None)
        if ordered:
            return Kind.DATE if kind is Kind.DATE else Kind.NUMBER
        return Kind.TEXT if kind is None or (kind is Kind.DATE and Kind.TEXT in hints) else kind

    def leaves(self, node: Node) -> frozenset[Node]:
        """The nodes whose value this one may hand on as it is."""
        if node not in self._leaves:
            passes = node.args[::2] if node.op == "if" else node.args * (node.op in ("group", "derived", *_EXTREMES))
            own = [node] if node.op in _EXTREMES or not passes else []
            self._leaves[node] = frozenset(own).union(*map(self.leaves, passes))
        return self._leaves[node]

    def _emit(self, node: Node, wanted: Kind) -> int:
        op, args = node.op, node.args
        if not all(_serves(leaf, wanted) for leaf in (self.leaves(node) if op == "derived" else [node])):
            raise node.error(f"{quote(node.text)} is not {wanted.value}, which is needed here", _CURES[wanted])
        match op:
            case "group" | "derived" | "positive":
                return self.emit(args[0], Kind.NUMBER if op == "positive" else wanted)
            case "column":
                return self.add(op, value=(node.value, wanted))
            case "text" if wanted is Kind.TEXT:
                return self.add(op, value=node.value)
            case "text":
                is_date = wanted is Kind.DATE
                return self.add("number", value=day_number(node.value) if is_date else key(node.value) in NO_YES[1])
            case "number" | "truth":
                return self.add("number", value=node.value)
            case "compare":
                pairs = zip(node.value, pairwise(args), strict=True)
                return self.add("and", *(self._compare(each, *pair) for each, pair in pairs))
            case "in":
                return self.add("or", *(self._compare("==", args[0], member) for member in args[1:]))
            case "if":
                return self.add(op, *map(self.emit, args, (wanted, Kind.TRUTH, wanted)))
            case "missing":
                kind = self.kind(args[0])
            case "min" | "max":
                kind = wanted
            case _:
                kind = Kind.DATE if op == "days" else Kind.TRUTH if op in _CONDITIONS else Kind.NUMBER
        return self.add(op, *(self.emit(arg, kind) for arg in args))

    def _compare(self, op: str, left: Node, right: Node) -> int:
        kind = self.kind(left, right, ordered=op not in ("==", "!="))
        steps = self.emit(left, kind), self.emit(right, kind)
        if kind is not Kind.TEXT:
            return self.add(op, *steps)
        leaves = self.leaves(left) | self.leaves(right)
        constants = sorted(leaf.value for leaf in leaves if leaf.op == "text")
        columns = {leaf.value for leaf in leaves if leaf.op == "column"}
        for name in columns:
            self.words[name] |= dict.fromkeys(constants)
        twins = set[str]().union(*(self._twins.get(name, ()) for name in columns))
        is_exact = bool(twins.intersection(map(key, constants)) if constants else twins)
        same = self.add("==", *(step if is_exact else self.add("fold", step) for step in steps))
        if (left.op == "text") != (right.op == "text"):
            self.mentions[same] = (
                Mention(left, right, steps[1]) if left.op == "text" else Mention(right, left, steps[0])
            )
        return same if op == "==" else self.add("not", same)


def _own_kind(leaf: Node) -> Kind | None:
    if leaf.op in ("column", "group", "derived", "if", *_EXTREMES):
        return None
    if leaf.op == "text":
        return Kind.DATE if _ISO_DATE.fullmatch(leaf.value) else Kind.TEXT
    return Kind.TRUTH if leaf.op in _CONDITIONS else Kind.NUMBER


def _serves(node: Node, wanted: Kind) -> bool:
    own = _own_kind(node)
    if node.op in _EXTREMES:
        return wanted is not Kind.TEXT
    if node.op == "text" and wanted is Kind.TRUTH:
        return key(node.value) in NO_YES[0] + NO_YES[1]
    if own is Kind.DATE:
        return wanted is Kind.TEXT or (wanted is Kind.DATE and day_number(node.value) is not None)
    return own in (None, wanted) or (own, wanted) == (Kind.TRUTH, Kind.NUMBER)


def _twins(words: Iterable[str]) -> set[str]:
    """The keys of words that differ only in spelling, as "a" and "A". Those must match exactly."""
    first: dict[str, str] = {}
    return {key(word) for word in words if first.setdefault(key(word), word) != word}
