"""Refuses a protocol that does not fit the tables. It looks at all the rows, so no deployed client runs it."""

from collections import Counter, defaultdict
from collections.abc import Iterable

import numpy as np

from fedcore.api import InputError
from fedcore_clients.expressions.compiler import Kind
from fedcore_clients.expressions.protocol import Protocol
from fedcore_clients.expressions.rows import KEPT, Rows, screen
from fedcore_clients.tables import ColumnReader, Vocabulary, natural_order
from fedcore_clients.tables.spelling import listing, quote, tidy


def vet_texts(protocol: Protocol, readers: Iterable[ColumnReader], place: str, whole: bool) -> None:
    """A text that matches nothing is most often misspelt. Unless `whole`, these tables may rightly lack a value."""
    roots, held, seen = protocol.roots(protocol.derived, True), set[int](), defaultdict[int, set[str]](set)
    for reader in readers:
        rows = Rows(protocol, reader, roots)
        held.update(*(rows.result(root).held for root in roots))
        for step in {each.subject_step for test, each in protocol.mentions.items() if test not in held}:
            seen[step].update(rows.cells(rows.result(step).values, Kind.TEXT).texts.tolist())
    matched = {each.subject_step for test, each in protocol.mentions.items() if test in held}
    problems = []
    for test, (constant, subject, step) in protocol.mentions.items():
        declared = protocol.columns.get(subject.value)
        is_known = step in matched or (declared and Vocabulary(declared.values or ()).find(constant.value) is not None)
        if test not in held and (whole or not is_known):
            problems.append(
                f"{place}: no row's {quote(subject.text)} is {quote(constant.value)} ({constant.place}). It holds "
                f"{_values(seen[step])}.\nSpell it as the table does, or give the table's `codes` in its sidecar."
            )
    if problems:
        raise InputError("\n".join(problems))


def vet_filter(protocol: Protocol, readers: Iterable[ColumnReader], place: str) -> None:
    counts, seen = Counter[int](), {name: set[str]() for name in protocol.sources((), True)}
    for reader in readers:
        if np.any((steps := screen(protocol, reader)) == KEPT):
            return
        counts.update(steps.tolist())
        for name, texts in seen.items():
            texts.update(tidy(text) for _, text in reader.table.columns[name].used())
    if counts:
        flow = "".join(f"\n  {name} ({counts[step]:,})" for step, name in enumerate(protocol.exclusions()))
        values = "".join(f"\n  {quote(name)} holds {_values(texts)}" for name, texts in seen.items())
        raise InputError(f"{place}: app.where keeps no row.{flow}{values}\nCorrect it, or check the columns' units.")


def _values(texts: set[str]) -> str:
    ordered = natural_order(texts - {""})
    return listing(ordered) + f", up to {quote(ordered[-1])}" * (len(ordered) > 12) if ordered else "nothing"
