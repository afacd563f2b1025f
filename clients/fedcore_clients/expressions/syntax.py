"""Parses expressions into trees. A job is untrusted text, so their length, size and depth are limited."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from fedcore_clients.tables.spelling import quote, tidy

MAX_LENGTH, MAX_NODES, MAX_DEPTH = 4000, 2000, 64
COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")

_ARGUMENTS = dict.fromkeys(("log", "log10", "exp", "sqrt", "abs", "missing"), 1) | {"days": 2, "min": 0, "max": 0}
"""How many each function takes; 0 for two or more."""
_CONDITIONAL, _NOT, _COMPARISON, _SIGN = 1, 4, 5, 8
_PRECEDENCE = {"if": _CONDITIONAL, "or": 2, "and": 3, "+": 6, "-": 6, "*": 7, "/": 7, "**": 9}
_PRECEDENCE |= dict.fromkeys((*COMPARISONS, "in", "not"), _COMPARISON)
_WORDS = ("and", "or", "not", "in", "if", "else")
_TOKEN = re.compile(
    r"(?P<number>(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eE][+-]?[0-9]++)?)|(?P<name>[^\W\d][\w.]*+)"
    r"""|(?P<column>`[^`]*+`)|(?P<text>'[^']*+'|"[^"]*+")|<>|\*\*|[<>=!]=|\S"""
)
_CURES = {
    "=": "Write == to compare.",
    "<>": "Write != for a difference.",
    "^": "Write ** for a power.",
    "is": "Write missing(COLUMN), or not missing(COLUMN).",
    **dict.fromkeys("≤≥≠", "Write <=, >= or !=."),
    **dict.fromkeys(("&", "|", "!", "~", *_WORDS), "The words are and, or, not, in, if and else, in lower case."),
    **dict.fromkeys("'\"`\u2018\u2019\u201c\u201d", "Open and close it with the same straight quote."),
}
_NAMES = "Put text in 'quotes', and a column's name in `backticks` if it has spaces or signs."
_SMALLER = "Write it more simply."


class ExpressionError(ValueError):
    """`key` is the path to the option at fault, within `[app]`."""

    def __init__(self, key: tuple[str, ...], message: str) -> None:
        super().__init__(message)
        self.key = key


@dataclass(frozen=True, eq=False)
class Node:
    """A token, or with `args` a tree. `op` is an operator, a function or a kind of leaf."""

    op: str
    key: tuple[str, ...]
    source: str
    start: int
    end: int
    value: Any = None
    args: tuple["Node", ...] = ()
    depth: int = 0

    @property
    def text(self) -> str:
        return " ".join(self.source[self.start : self.end].split())

    @property
    def place(self) -> str:
        return f"app.{'.'.join(self.key)}, at character {self.start + 1}"

    def error(self, what: str, cure: str) -> ExpressionError:
        return ExpressionError(self.key, f"at character {self.start + 1}, {what}. {cure}")


class Parser:
    """One for all of a job's expressions. `resolve` gives a column's agreed name, or a derived column's tree."""

    def __init__(self, resolve: Callable[[Node], str | Node]) -> None:
        self._resolve, self._nodes = resolve, 0
        self._tokens: list[Node] = []

    def parse(self, key: tuple[str, ...], source: str) -> Node:
        if len(source) > MAX_LENGTH:
            raise ExpressionError(key, f"has over {MAX_LENGTH:,} characters. {_SMALLER}")
        self._tokens = list(_tokens(key, source))[::-1]
        tree = self._expression(0, 0)
        self._expect("end", "an operator")
        return tree

    def _expression(self, above: int, nesting: int) -> Node:
        """Precedence climbing: takes the operators that bind more tightly than `above`."""
        if (nesting := nesting + 1) > MAX_DEPTH:
            raise _too_deep(self._tokens[-1])
        left = self._operand(nesting)
        while (precedence := _PRECEDENCE.get(op := self._tokens[-1].op, 0)) > above:
            if precedence == _COMPARISON:
                left = self._comparison(left, nesting)
                continue
            args = [left]
            while self._take(op):
                args.append(self._expression(precedence - (op == "**"), nesting))
                if op not in ("and", "or"):
                    break
            if op == "if":
                self._expect("else", '"else"')
                args.append(self._expression(0, nesting))
            left = self._node(op, left, args[-1], args)
        return left

    def _comparison(self, left: Node, nesting: int) -> Node:
        if self._tokens[-1].op in COMPARISONS:
            ops, args = [], [left]
            while self._tokens[-1].op in COMPARISONS:
                ops.append(self._tokens.pop().op)
                args.append(self._expression(_COMPARISON, nesting))
            tree = self._node("compare", left, args[-1], args, tuple(ops))
        else:
            is_negated = self._take("not")
            self._expect("in", '"in"')
            if not (is_square := self._take("[")):
                self._expect("(", "a list such as (1, 2)")
            members, last = self._list("]" if is_square else ")", nesting)
            tree = self._node("in", left, last, [left, *members])
            tree = self._node("not", left, last, [tree]) if is_negated else tree
        if _PRECEDENCE.get((token := self._tokens[-1]).op) == _COMPARISON:
            raise token.error(f"{quote(token.text)} follows a comparison", "Join the two with and.")
        return tree

    def _operand(self, nesting: int) -> Node:
        token = self._tokens.pop()
        if token.op in ("number", "text", "truth"):
            return self._node(token.op, token, token, [], token.value)
        if token.op in ("not", "-", "+"):
            inner = self._expression(_NOT if token.op == "not" else _SIGN, nesting)
            return self._node({"-": "negative", "+": "positive"}.get(token.op, "not"), token, inner, [inner])
        if token.op == "(":
            inner = self._expression(0, nesting)
            return self._node("group", token, self._expect(")", '")"'), [inner])
        if token.op == "name" and self._take("("):
            return self._call(token, nesting)
        if token.op not in ("name", "column"):
            raise _unexpected(token, "a column or a value")
        if isinstance(found := self._resolve(token), Node):
            return self._node("derived", token, token, [found])
        return self._node("column", token, token, [], found)

    def _call(self, name: Node, nesting: int) -> Node:
        if (count := _ARGUMENTS.get(name.value)) is None:
            cure = f"Choose from: {', '.join(sorted(_ARGUMENTS))}. A conditional is A if CONDITION else B."
            raise name.error(f"{quote(name.text)} is no function", cure)
        args, last = self._list(")", nesting)
        if len(args) != count if count else len(args) < 2:
            example = ("x, y, ...", "x", "start, end")[count]
            raise name.error(f"{name.value} has the wrong number of arguments", f"Write {name.value}({example}).")
        return self._node(name.value, name, last, args)

    def _list(self, closer: str, nesting: int) -> tuple[list[Node], Node]:
        members = [self._expression(0, nesting)]
        while self._take(",") and self._tokens[-1].op != closer:
            members.append(self._expression(0, nesting))
        return members, self._expect(closer, f'"," or "{closer}"')

    def _take(self, op: str) -> bool:
        return self._tokens[-1].op == op and bool(self._tokens.pop())

    def _expect(self, op: str, wanted: str) -> Node:
        if (token := self._tokens.pop()).op != op:
            raise _unexpected(token, wanted)
        return token

    def _node(self, op: str, first: Node, last: Node, args: list[Node], value: Any = None) -> Node:
        self._nodes += 1
        if self._nodes > MAX_NODES:
            raise last.error(f"the job's expressions have over {MAX_NODES:,} parts in all", "Use fewer.")
        if (depth := 1 + max((arg.depth for arg in args), default=0)) > MAX_DEPTH:
            raise _too_deep(last)
        return replace(first, op=op, end=last.end, value=value, args=tuple(args), depth=depth)


def _tokens(key: tuple[str, ...], source: str) -> Iterator[Node]:
    for found in _TOKEN.finditer(source):
        text = found[0]
        token = Node(found.lastgroup or text, key, source, *found.span(), text)
        if token.op == "number":
            if not math.isfinite(float(text)):
                raise token.error("the number is too large", "Use a larger unit.")
            yield replace(token, value=float(text))
        elif token.op in ("column", "text"):
            if not (inner := tidy(text[1:-1])) or not token.text.isprintable():
                cure = "Correct it. To test for an empty cell, write missing(COLUMN)."
                raise token.error("the quotes hold nothing, or a character that cannot be shown", cure)
            yield replace(token, value=inner)
        elif text in ("true", "false", "True", "False", "TRUE", "FALSE"):
            yield replace(token, op="truth", value=float(text.lower() == "true"))
        else:
            yield replace(token, op=text) if text in _WORDS else token
    yield Node("end", key, source, len(source), len(source))


def _unexpected(token: Node, wanted: str) -> ExpressionError:
    if token.op == "end":
        return token.error(f"the text ends where {wanted} is needed", "Complete it.")
    cure = "Correct it." if token.text in _WORDS else _CURES.get(token.text.lower(), _NAMES)
    return token.error(f"{quote(token.text)} stands where {wanted} is needed", cure)


def _too_deep(node: Node) -> ExpressionError:
    return node.error(f"it is nested over {MAX_DEPTH} deep, with the derived columns that it reads", _SMALLER)
