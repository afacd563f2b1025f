"""Tells from words alone which of a label's two values is the event. How often each occurs says nothing."""

import re

from fedcore_clients.drafting import names
from fedcore_clients.tables.spelling import NO_YES, key

_NO = {*NO_YES[0], "f", "non", "nein", "nee", "nej", "nei", "nie", "não", "nao", "-", "neg", "negative", "absent"}
_YES = {*NO_YES[1], "t", "oui", "ja", "si", "sí", "sì", "tak", "sim", "+", "pos", "positive", "present"}
_WELL = {"alive", "living", "survived", "survivor", "censored", "benign", "control", "healthy", "normal", "none"}
_DEAD = {"dead", "died", "death", "deceased", "expired"}
_ILL = {*_DEAD, "event", "malignant", "case", "abnormal", "relapse", "recurrence", "progression"}
_CODE = re.compile(r"\(?\d+ ?[-:=.,)_ ]+(?=[^\W\d])")
_NEGATION = re.compile(r"(no|not|non)[-_ ]+")


def find_event(label: str, values: tuple[str, str]) -> int | None:
    """The index of the value that is the event, or None if neither the values nor the label's name settle it."""
    words = [_CODE.sub("", folded, 1) if _CODE.match(folded) else folded for folded in map(key, values)]
    return next((index for index in (0, 1) if _is_event(label, words[index], words[1 - index])), None)


def _is_event(label: str, word: str, other: str) -> bool:
    if word in _YES and other in _NO:
        return not names.names_an_absence(label)
    if word in _ILL and other in _WELL:
        return True
    if (negation := _NEGATION.match(other)) and other[negation.end() :] == word:
        return word not in _WELL and not names.names_an_absence(word)
    # Beside a death, anything but another bad outcome is its absence.
    return word in _DEAD and _ILL.isdisjoint(re.findall(r"\w+", other))
