"""A job's `where` and derived columns, checked and compiled from the job alone."""

from collections.abc import Collection, Iterable, Mapping

from fedcore_clients.expressions.compiler import Compiler, Kind
from fedcore_clients.expressions.evaluation import Use, needed
from fedcore_clients.expressions.syntax import COMPARISONS, ExpressionError, Node, Parser
from fedcore_clients.tables import Column, Vocabulary
from fedcore_clients.tables.spelling import NO_YES, key, quote, spell, tidy

MAX_DERIVED, _LONGEST_NAME = 100, 200
UNKNOWN = "Criteria unknown"


class Protocol:
    """`columns` are all that the model uses, and `categories` names those that are no numbers."""

    def __init__(
        self,
        where: str | None,
        derive: Mapping[str, str],
        columns: Mapping[str, Column],
        categories: Collection[str],
        patient: str | None,
    ) -> None:
        self.columns, self._categories = columns, categories
        names = _Names(columns, derive, patient)
        parser = Parser(names.resolve)
        for name, source in derive.items():
            names.trees[names.agreed(name)] = parser.parse(("derive", name), source)
        tree = None if where is None else parser.parse(("where",), where)
        clauses = {each.text: each for each in (tree.args if tree.op == "and" else [tree])} if tree else {}
        for name, each in names.trees.items():
            if name not in columns and name not in names.read:
                raise ExpressionError(each.key, "is not used. Declare it in [app.columns], or remove it.")
        self.criteria = list(clauses)
        """The parts of `where` between its outermost `and`s."""
        self.respelled = names.respelled
        """The agreed name of each real column that an expression spells in another way."""
        self.computed = list(names.trees)
        """Every derived column, whether the model or only an expression uses it."""

        hints = {name: Kind.TEXT if name in categories else Kind.NUMBER for name in columns}
        self.words = {name: [tidy(spell(each)) for each in column.values or ()] for name, column in columns.items()}
        """Each column's declared values, and the text constants that it is compared with."""
        # The first pass learns what each column holds, which settles `a < b` or `missing(a)` in the second.
        for _ in range(2):
            compiler = Compiler(hints, self.words)
            self.derived = {
                name: self._root(compiler, name, each) for name, each in names.trees.items() if name in columns
            }
            tests = [compiler.emit(each, Kind.TRUTH) for each in clauses.values()]
            self.filter = compiler.add("first false", *tests) if tests else None
            """The step that gives the first criterion that a row does not meet; -1 if it meets all."""
            self.steps = list(compiler.steps)
            uses = [step.value for step in self.steps if step.op == "column"]
            hints |= {name: kind for kind in (Kind.NUMBER, Kind.DATE) for name, each in uses if each is kind}
            for name, words in compiler.words.items():
                self.words[name] = list(dict.fromkeys([*self.words.get(name, ()), *words]))
        self.origins, self.mentions = compiler.origins, compiler.mentions

    def exclusions(self) -> list[str]:
        return [*(f"Not meeting: {each}" for each in self.criteria), *[UNKNOWN] * bool(self.criteria)]

    def count_constants(self) -> int:
        """Each place where a row's value meets a constant, or is compared with another.

        Distinct constants would not do: a few of them can be added up to spell any number of identifiers.
        """
        is_constant, count = list[bool](), 0
        for step in self.steps:
            given = [is_constant[arg] for arg in step.args]
            is_constant.append(step.op != "column" and all(given))
            count += 0 if is_constant[-1] else sum(given) or step.op in COMPARISONS
        return count

    def roots(self, names: Iterable[str], filtered: bool) -> list[int]:
        """The steps that give the derived columns among `names`, and with `filtered` any filter."""
        derived = [self.derived[name][0] for name in names if name in self.derived]
        return [*derived, self.filter] if filtered and self.filter is not None else derived

    def uses(self, roots: Iterable[int]) -> list[Use]:
        steps = (self.steps[index] for index in needed(self.steps, *roots))
        return [step.value for step in steps if step.op == "column"]

    def sources(self, names: Collection[str], filtered: bool) -> list[str]:
        """The real columns from which `names` come, and with `filtered` those that `where` reads."""
        read = (name for name, _ in self.uses(self.roots(names, filtered)))
        return list(dict.fromkeys([*(name for name in names if name not in self.derived), *read]))

    def truth_words(self, name: str) -> list[str | None]:
        """How a column's entry spells false and true."""
        values = Vocabulary(self.columns[name].values or (0, 1))
        return [next((word for word in words if values.find(word) is not None), None) for words in NO_YES]

    def _root(self, compiler: Compiler, name: str, tree: Node) -> tuple[int, Kind]:
        kind, is_category = compiler.kind(tree), name in self._categories
        if kind is Kind.TRUTH and None in self.truth_words(name):
            raise ExpressionError(tree.key, 'is true or false. Declare it with values = [0, 1], or ["no", "yes"].')
        if kind is Kind.TEXT and not is_category and any(leaf.op == "text" for leaf in compiler.leaves(tree)):
            raise ExpressionError(tree.key, "is text. List its `values` in [app.columns].")
        if kind in (Kind.TEXT, Kind.DATE):
            kind = Kind.TEXT if is_category else Kind.NUMBER
        return compiler.emit(tree, kind), kind


class _Names:
    """Gives each column one name, however the job's expressions spell it."""

    def __init__(self, columns: Iterable[str], derive: Collection[str], patient: str | None) -> None:
        if len(derive) > MAX_DERIVED:
            raise ExpressionError(("derive",), f"has over {MAX_DERIVED} columns. Remove some.")
        self._exact = {tidy(name): name for name in columns}
        self._loose = {key(name): name for name in self._exact.values()}
        self._patient, self._derived = patient and key(patient), set[str]()
        for name in derive:
            if not 0 < len(tidy(name)) <= _LONGEST_NAME or not name.isprintable():
                raise ExpressionError(("derive",), f"{quote(name)} cannot name a column. Give it a short, plain name.")
            if key(name) == self._patient or self.agreed(name) in self._derived:
                raise ExpressionError(("derive", name), "names the patients, or another derived column. Rename it.")
            self._derived.add(self.agreed(name))
        self.trees: dict[str, Node] = {}
        self.read: set[str] = set()
        self.respelled: dict[str, str] = {}

    def agreed(self, name: str) -> str:
        return self._exact.get(tidy(name)) or self._loose.setdefault(key(name), name)

    def resolve(self, token: Node) -> str | Node:
        name, shown = self.agreed(token.value), quote(token.value)
        if key(name) == self._patient:
            raise token.error(f"{shown} identifies patients, so no expression can read it", "Use another column.")
        self.read.add(name)
        if name in self.trees:
            return self.trees[name]
        if name in self._derived:
            cure = "Derive it on an earlier line. A derived column cannot have the name of one that it is made from."
            raise token.error(f"{shown} is read before it is derived", cure)
        if tidy(token.value) != tidy(name):
            self.respelled[token.value] = name
        return name
