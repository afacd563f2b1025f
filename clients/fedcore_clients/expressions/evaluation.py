"""Runs steps over columns. Every value is a float64, with NaN for a missing one, and no row affects another."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce

import numpy as np
from numpy.typing import NDArray

from fedcore_clients.expressions.compiler import Kind, Step
from fedcore_clients.tables.columns import Floats
from fedcore_clients.tables.spelling import key

Use = tuple[str, Kind]
"""A real column, and how it is read."""

_HELD = 2**23
"""About how many values are held at once, however many steps there are."""
_STRICT: dict[str, Callable[..., Floats]] = {
    **{"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide, "**": np.power, "negative": np.negative},
    **{"==": np.equal, "!=": np.not_equal, "<": np.less, "<=": np.less_equal, ">": np.greater, ">=": np.greater_equal},
    **{"log": np.log, "log10": np.log10, "exp": np.exp, "sqrt": np.sqrt, "abs": np.abs, "not": np.logical_not},
    "min": lambda *args: reduce(np.minimum, args),
    "max": lambda *args: reduce(np.maximum, args),
    "days": lambda start, end: end - start,
}
"""These give a missing value if any argument is missing."""


class Texts:
    """Numbers each spelling, so that text is a float like everything else."""

    def __init__(self) -> None:
        self.codes: dict[str, int] = {}

    def code(self, text: str | None) -> float:
        return np.nan if text is None else self.codes.setdefault(text, len(self.codes))

    def folded(self) -> Floats:
        """For each code, a number that other spellings of its text share. A last NaN is for missing cells."""
        keys: dict[str, int] = {}
        return np.array([*(keys.setdefault(key(text), len(keys)) for text in self.codes), np.nan])


@dataclass(frozen=True)
class Result:
    values: Floats
    undefined: dict[int, NDArray[np.intp]] = field(default_factory=dict)
    """For each step that had no value, as the logarithm of 0 has none: the rows that are missing in the end."""
    held: set[int] = field(default_factory=set)
    """The tests for equality that held in some row."""


def needed(steps: Sequence[Step], *roots: int) -> list[int]:
    """The roots and all that they are computed from, in order."""
    found = set(roots)
    for index in reversed(range(len(steps))):
        if index in found:
            found.update(steps[index].args)
    return sorted(found)


def evaluate(steps: Sequence[Step], root: int, columns: Mapping[Use, Floats], texts: Texts, rows: int) -> Result:
    """No cell can make this raise."""
    order, result = needed(steps, root), Result(np.empty(rows))
    constants = {index: texts.code(steps[index].value) for index in order if steps[index].op == "text"}
    folded = texts.folded() if any(steps[index].op == "fold" for index in order) else np.empty(0)
    size = _HELD // len(order)
    for start in range(0, rows, size):
        block, values, failed = slice(start, min(start + size, rows)), dict[int, Floats](), {}
        for index in order:
            op, places, value = steps[index]
            args = [values[place] for place in places]
            if op == "column":
                values[index] = columns[value][block]
            elif op in ("number", "text"):
                values[index] = np.full(block.stop - start, constants.get(index, value), np.float64)
            elif op == "fold":
                values[index] = folded[np.nan_to_num(args[0], nan=-1).astype(np.intp)]
            elif op in _STRICT:
                with np.errstate(all="ignore"):
                    found, known = _STRICT[op](*args), ~np.isnan(args).any(0)
                values[index] = np.where(known & np.isfinite(found), found, np.nan)
                failed[index] = known & np.isnan(values[index])
                if op == "==" and (values[index] == 1).any():
                    result.held.add(index)
            else:
                values[index] = _three_valued(op, np.stack(args))
        result.values[block] = values[root]
        for index, mask in failed.items():
            if len(lost := np.flatnonzero(mask & np.isnan(values[root]))):
                result.undefined[index] = np.append(result.undefined.get(index, lost[:0]), start + lost)
    return result


def _three_valued(op: str, args: Floats) -> Floats:
    """The operations that can have a value though an argument has none. They follow SQL, but for the conditional."""
    match op:
        case "and":
            return np.where((args == 0).any(0), 0.0, args.min(0))
        case "or":
            return np.where((args == 1).any(0), 1.0, args.max(0))
        case "if":
            return np.where(args[1] == 1, args[0], np.where(args[1] == 0, args[2], np.nan))
        case "first false":
            return np.asarray(np.where((args == 0).any(0), (args == 0).argmax(0), -args.min(0)))
    return np.asarray(np.isnan(args[0]), np.float64)
