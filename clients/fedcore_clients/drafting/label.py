"""Chooses the objective, and the classes of a label that has them."""

import shlex
from collections.abc import Sequence

import numpy as np

from fedcore.api import InputError
from fedcore_clients.drafting import entries
from fedcore_clients.drafting.entries import Entry
from fedcore_clients.drafting.events import find_event
from fedcore_clients.drafting.profile import Kind, Profile, kind_of
from fedcore_clients.tables import Value, Vocabulary, natural_order, quote, spell
from fedcore_clients.tables.spelling import listing

_MOST_CODES = 10


def label_entry(
    label: Profile, objective: str | None, event: str | None, declared: Sequence[Value] | None, place: str
) -> tuple[str, Entry]:
    """The objective, if it was not given, and the label's line. `declared` are the values that the user listed."""
    if len(label.keys) < 2:
        found = "has one value only" if label.keys else "is empty"
        raise InputError(f"{place}: the label {found}, so there is nothing to learn.\nChoose another --label or table.")
    if event is not None and objective in ("multiclass", "regression", "count"):
        raise InputError(f'A "{objective}" label has no event.\nLeave out --event, or --objective.')
    if declared:
        if event is not None and Vocabulary(declared).find(event) != len(declared) - 1:
            raise InputError("--event is not the last of the label's values, which is the event.\nGive only one.")
        objective = objective or ("binary" if len(declared) == 2 else "multiclass")
        return objective, Entry(label.name, {"values": list(declared)})
    objective = objective or ("binary" if event is not None else _choose_objective(label.without_strays(2), place))
    if objective in ("regression", "count"):
        if not label.is_numeric:
            raise InputError(f'{place}: a "{objective}" label holds numbers.\nChoose another --label or --objective.')
        return objective, entries.number(label)
    if objective == "multiclass":
        common = _classes(label, label.common(), place)
        # A run needs `min_cell` patients of each class to be left for training, once the test rows are held out.
        large = [index for index in common if label.people[index] >= 2 * label.min_cell]
        return objective, entries.category(label, [label.value(each) for each in (large if large[1:] else common)])
    pair = _two_classes(label, objective, event, place)
    return objective, entries.category(label, [label.value(each) for each in _event_last(label, pair, event, place)])


def _choose_objective(label: Profile, place: str) -> str:
    common = label.common()
    covered = label.counts[common].sum() / label.filled
    coded = label.is_numeric and label.are_codes(_MOST_CODES)
    if len(label.keys) == 2 or (len(common) == 2 and covered >= 0.9 and (coded or not label.is_numeric)):
        return "binary"
    if kind_of(label) is not Kind.DATE:
        if label.is_numeric:
            return "multiclass" if coded else "regression"
        if len(common) > 1 and covered >= 0.5:
            return "multiclass"
    raise InputError(
        f"{place}: its {len(label.keys):,} values are neither numbers nor classes of {label.min_cell} or more "
        "patients.\nChoose another --label, or group its values in the table."
    )


def _two_classes(label: Profile, objective: str, event: str | None, place: str) -> list[int]:
    # Neither a coding of no and yes, nor a value that the user typed, is learned from a patient.
    if label.is_no_yes:
        return [0, 1]
    named = None if event is None else Vocabulary(label.spellings).find(event)
    chosen = label.common()
    chosen += [named] if named is not None and named not in chosen else []
    # A third status is seldom a slip, and leaving its patients out would bias the survival of the rest.
    if len(chosen) > 2 or len(label.keys) > (2 if objective == "survival" else _MOST_CODES + 2):
        texts = natural_order(label.spellings)
        codes = (f"{quote(text)} = {int(label.spellings.index(text) == named)}" for text in texts[:_MOST_CODES])
        raise InputError(
            f'{place}: a "{objective}" label has two classes, but this one has {len(texts):,}: {listing(texts)}.\n'
            "Choose another --label or --objective. Or recode the values, with 1 for the event and 0 for the rest, in "
            "a file named as the table with .fedcore.toml added, and then leave out --event:\n"
            f"[columns]\n{quote(label.name)}.codes = {{ {', '.join(codes)} }}"
        )
    return _classes(label, chosen, place)


def _classes(label: Profile, chosen: list[int], place: str) -> list[int]:
    if len(chosen) < 2:
        column = (
            f"{quote(label.name)} = {{ values = [{listing(label.spellings[i] for i in np.argsort(-label.people))}] }}"
        )
        raise InputError(
            f"{place}: it has no two classes of {label.min_cell} or more patients, and a draft names no smaller one.\n"
            "Use a larger table. If the classes are no secret, list them yourself, with any event last: "
            f"--set {shlex.quote(f'app.columns={{ {column} }}')}"
        )
    return chosen


def _event_last(label: Profile, pair: list[int], event: str | None, place: str) -> list[int]:
    first, second = (spell(label.value(index)) for index in pair)
    found = find_event(label.name, (first, second)) if event is None else Vocabulary([first, second]).find(event)
    if found is None:
        problem = "the words do not say which is the event" if event is None else f"neither is {quote(event)}"
        raise InputError(
            f"{place}: the label holds {quote(first)} and {quote(second)}, and {problem}.\n"
            f"Name the outcome whose risk the model is to predict: --event {shlex.quote(first)} or --event "
            f"{shlex.quote(second)}"
        )
    return [pair[1 - found], pair[found]]
