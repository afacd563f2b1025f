"""Matches text from a file to the words of a job."""

from collections.abc import Iterable

from fedcore_clients.tables.spelling import key, spell, tidy


class Vocabulary:
    """Finds a word however it is spelled. Words that differ only in spelling, as "a" and "A", must match exactly."""

    def __init__(self, words: Iterable[object]) -> None:
        self._exact: dict[str, int] = {}
        self._loose: dict[str, int | None] = {}
        for index, word in enumerate(words):
            text = tidy(spell(word))
            if text not in self._exact:
                self._exact[text] = index
                self._loose[key(text)] = None if key(text) in self._loose else index

    def find(self, text: str) -> int | None:
        index = self._exact.get(tidy(text))
        return self._loose.get(key(text)) if index is None else index
