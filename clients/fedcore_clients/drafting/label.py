"""Chooses the objective, and the classes of a label that has them."""

import numpy as np

from fedcore.api import InputError
from fedcore_clients.drafting.profile import RARE, Kind, Profile, kind_of
from fedcore_clients.tables import natural_order
from fedcore_clients.tables.spelling import NO_YES

_MOST_CODES = 10
_NEGATIVE = {*NO_YES[0], "-", "neg", "negative", "absent", "none", "alive", "living", "survived", "censored"}
_NEGATIVE |= {"benign", "control", "healthy", "normal"}
_POSITIVE = {*NO_YES[1], "+", "pos", "positive", "present", "dead", "died", "deceased", "malignant", "case", "event"}


def choose_objective(label: Profile, place: str) -> str:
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
        f"{place}: its {len(label.keys):,} values are neither numbers nor classes of {RARE} or more patients.\n"
        "Choose another --label, or group its values in the table."
    )


def classes(label: Profile, objective: str, place: str) -> list[int]:
    """The classes to declare, with the positive one last if there are two."""
    chosen = label.common() if len(label.keys) > 2 else [0, 1]
    if objective == "multiclass" and label.is_numeric and label.are_codes(_MOST_CODES):
        chosen = [int(index) for index in label.numbers.argsort() if not np.isnan(label.numbers[index])]
    if len(chosen) < 2 or (objective != "multiclass" and len(chosen) > 2):
        needed = "two or more" if objective == "multiclass" else "two"
        raise InputError(
            f'{place}: a "{objective}" label has {needed} classes, but {len(chosen):,} of its {len(label.keys):,} '
            f"values are held by {RARE} or more patients.\nChoose another --label or --objective."
        )
    if objective == "multiclass" and len(chosen) > 2:
        return chosen
    order = natural_order(label.keys[index] for index in chosen)

    def positiveness(index: int) -> tuple[int, int, int]:
        folded = label.keys[index]
        if label.is_numeric:
            return 0, 0, order.index(folded)
        return (folded in _POSITIVE) - (folded in _NEGATIVE), -int(label.counts[index]), order.index(folded)

    return sorted(chosen, key=positiveness)
