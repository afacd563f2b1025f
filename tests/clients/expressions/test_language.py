import math
import operator
import time
from random import Random

import numpy as np
import pytest

from fedcore_clients.expressions import evaluation
from fedcore_clients.expressions.evaluation import Texts, evaluate
from fedcore_clients.expressions.protocol import Protocol
from fedcore_clients.expressions.syntax import ExpressionError
from fedcore_clients.tables import Column

CELLS = [None, 0.0, 1.0, -1.0, 2.0, 0.5, -3.0, 75.0, 1e15, 1e-300]
ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
ORDER = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "==": operator.eq, "!=": operator.ne}
FUNCTIONS = {"log": math.log, "log10": math.log10, "exp": math.exp, "sqrt": math.sqrt, "abs": abs, "-": operator.neg}


def compiled(source, numbers=()):
    return Protocol(None, {"out": source}, dict.fromkeys(("out", *numbers), Column()), (), "id")


def run(source, rows=({},)):
    protocol = compiled(source, "abc")
    root = protocol.derived["out"][0]
    columns = {use: np.array([row.get(use[0]) for row in rows], float) for use in protocol.uses([root])}
    values = evaluate(protocol.steps, root, columns, Texts(), len(rows)).values
    return [None if math.isnan(value) else value for value in values.tolist()]


def strict(function, *parts):
    def value(row):
        args = [part(row) for part in parts]
        try:
            return None if None in args or not math.isfinite(result := function(*args)) else float(result)
        except (ValueError, ArithmeticError):
            return None

    return value


def kleene(decisive, parts):
    def value(row):
        args = [part(row) for part in parts]
        return decisive if decisive in args else None if None in args else 1 - decisive

    return value


def number(random, depth):
    """An expression, and a function that computes it for one row in plain Python."""
    if not depth or random.random() < 0.15:
        name, constant = random.choice("abc"), random.choice([0, 1, 2, 0.5, 75])
        return (name, lambda row: row[name]) if random.random() < 0.7 else (str(constant), lambda row: constant)
    (x, left), (y, right), choice = number(random, depth - 1), number(random, depth - 1), random.randrange(6)
    if choice == 0:
        name = random.choice(list(FUNCTIONS))
        return f"{name}({x})", strict(FUNCTIONS[name], left)
    if choice == 1:
        pick = random.choice([min, max])
        return f"{pick.__name__}({x}, {y})", strict(pick, left, right)
    if choice == 2:
        text, test = truth(random, depth - 1)
        return f"({x} if {text} else {y})", lambda row: {1: left, 0: right, None: lambda _: None}[test(row)](row)
    op = random.choice(list(ARITHMETIC))
    return f"({x} {op} {y})", strict(ARITHMETIC[op], left, right)


def truth(random, depth):
    choice = random.randrange(6 if depth else 4)
    if choice >= 4:
        (p, first), (q, second) = truth(random, depth - 1), truth(random, depth - 1)
        if choice == 4:
            return f"(not {p})", strict(operator.not_, first)
        return random.choice(
            [(f"({p} and {q})", kleene(0, [first, second])), (f"({p} or {q})", kleene(1, [first, second]))]
        )
    # Two libraries may round a logarithm differently, so what is compared has none.
    (x, a), (y, b), (z, c) = (number(random, 0) for _ in range(3))
    one, two = random.choices(list(ORDER), k=2)
    return [
        (f"({x} {one} {y})", strict(ORDER[one], a, b)),
        (f"({x} {one} {y} {two} {z})", kleene(0, [strict(ORDER[one], a, b), strict(ORDER[two], b, c)])),
        (f"({x} in ({y}, {z}))", kleene(1, [strict(operator.eq, a, b), strict(operator.eq, a, c)])),
        (f"missing({x} / {y})", lambda row: float(strict(operator.truediv, a, b)(row) is None)),
    ][choice]


def test_random_expressions_equal_plain_python_row_by_row(monkeypatch):
    monkeypatch.setattr(evaluation, "_HELD", 700)
    random = Random(0)
    for _ in range(300):
        source, expected = random.choice([number, truth])(random, 3)
        rows = [{name: random.choice(CELLS) for name in "abc"} for _ in range(40)]
        found, plain = (np.array(each, float) for each in (run(source, rows), list(map(expected, rows))))
        np.testing.assert_allclose(found, plain, rtol=1e-9, atol=1e-12, err_msg=source)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("1 + 2 * 3 - 8 / 4 / 2", 1 + 2 * 3 - 8 / 4 / 2),
        ("-2 ** 2 + 2 ** 3 ** 2 + 2 ** -1", -4 + 512 + 0.5),
        ("10 - 3 - 2", 5),
        ("true or false and false", 1),
        ("not 1 > 2 and false", 0),
        ("1 if false else 2 if true else 3", 2),
        ("3 not in [1, 2,]", 1),
        ("(1 < 2) + (2 < 3) + (3 < 3)", 2),
        ("days('2020-02-28', '2020-03-01')", 2),
        ("unknown ** 0", None),
        ("9 ** 9 ** 9 ** 9", None),
        ("(-8) ** 0.5", None),
        ("16777217 - 16777216", 1),
    ],
)
def test_operators_bind_as_in_python(source, expected):
    assert run(source) == [expected]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("a = 1", 'character 3, "=" .* Write == to compare'),
        ("a > 1 AND b > 1", "character 7, .* in lower case"),
        ("a >", "character 4, the text ends"),
        ("(a", r'character 3, the text ends where "\)"'),
        ("a == 'x", "character 6, .* same straight quote"),
        ("body mass", "character 6, .*backticks"),
        ("ln(a)", "character 1, .* no function. Choose from: abs"),
        ("__import__('os')", "no function"),
        ("days(a)", r"Write days\(start, end\)"),
        ("a > 'b'", "character 5, .* is not a number"),
        ("a + 1 and b", "character 1, .* is not true or false"),
        ("a > '2020-02-30'", "character 5, .* is not a date"),
        ("a == ''", r"missing\(COLUMN\)"),
        ("a == '\x1b[2J'", "cannot be shown"),
        ("1 < a in (1, 2)", "follows a comparison"),
        ("1e999", "too large"),
        ("ID + 1", "identifies patients"),
        ("out + 1", "read before it is derived"),
        ("'a' if a else 'b'", "List its `values`"),
        ("a" * 5000, "over 4,000 characters"),
        ("(" * 1900 + "a" + ")" * 1900, "nested over 64"),
        ("-" * 3000 + "a", "nested over 64"),
        ("+".join("a" * 100), "nested over 64"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_expression_gets_its_place_and_cure(source, message):
    with pytest.raises(ExpressionError, match=message):
        compiled(source)


def test_limits_count_all_of_a_jobs_expressions_and_reuse_takes_no_time():
    def chain(count, source):
        derive = {"x0": "a"} | {f"x{at}": source.replace("?", f"x{at - 1}") for at in range(1, count)}
        return Protocol(None, derive, {f"x{count - 1}": Column()}, (), None)

    start = time.process_time()
    assert len(chain(20, "? in (?, ?, ?, ?)").steps) < 100
    for count, source, message in [(101, "?", "100 columns"), (70, "?", "nested"), (9, f"min({'?,' * 300}a)", "2,000")]:
        with pytest.raises(ExpressionError, match=message):
            chain(count, source)
    assert time.process_time() - start < 2


def test_any_text_is_refused_or_runs():
    pieces = "a b `c` 1 .5 1e308 'x' '2020-01-31' true ( ) [ ] , + - * / ** < == != and or not in if else log min days"
    pieces = [*pieces.split(), "missing(", "min(", "days(", "'", "`", "\0", "é", "\n"]
    random, ran = Random(0), 0
    for _ in range(3000):
        parts = random.choice([number, truth])(random, 2)[0].split()
        for _ in range(random.randrange(1, 3)):
            at = random.randrange(len(parts) + 1)
            parts[at : at + random.randrange(2)] = random.choices(pieces, k=random.randrange(3))
        try:
            protocol = compiled(" ".join(parts))
        except ExpressionError:
            continue
        texts, root = Texts(), protocol.derived["out"][0]
        columns = {use: np.array([texts.code("x"), np.nan]) for use in protocol.uses([root])}
        assert not np.isinf(evaluate(protocol.steps, root, columns, texts, 2).values).any()
        ran += 1
    assert 300 < ran < 2700
