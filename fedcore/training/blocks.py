"""`[blocks]`: the parts of a model that a client can train without the rest, and who adds to which."""

import re
from collections.abc import Iterable, Mapping

from fedcore.api.job import Job, fewest_in_block
from fedcore.api.randomness import derive_seed

Held = tuple[int, ...]
"""Some blocks, by their numbers, in order."""


class Blocks:
    """A block is one item of a numbered list of layers, such as "transformer.h.0", or else one layer."""

    def __init__(self, job: Job, trainable: Iterable[str]) -> None:
        self.fewest = fewest_in_block(job)
        groups: dict[str, list[str]] = {}
        for name in trainable:
            numbered = re.match(r"(.*?\.)??\d+(?=\.)", name)
            groups.setdefault(numbered[0] if numbered else name.rpartition(".")[0] or name, []).append(name)
        self._seed = job.seed
        self.names = tuple(groups)
        self._tensors = tuple(groups.values())

    def in_turn(self, round: int) -> list[int]:
        """The order in which clients take blocks. It is the same for all, so that they meet in the first ones.

        Each block comes first once in a cycle. A block that does not fit gives its turn to the next, so the order
        changes from cycle to cycle, lest that always be the same one.
        """
        cycle, place = divmod(round - 1, len(self.names))
        top, *rest = reversed(range(len(self.names)))
        if cycle:
            rest.sort(key=lambda block: derive_seed(self._seed, "blocks", cycle, block))
        ring = [top, *rest]
        return ring[place:] + ring[:place]

    def tensors(self, blocks: Iterable[int]) -> list[str]:
        return [name for block in sorted(blocks) for name in self._tensors[block]]

    def is_valid(self, held: Held) -> bool:
        return bool(held) and list(held) == sorted(set(held)) and 0 <= held[0] <= held[-1] < len(self.names)

    def assign(self, trained: Mapping[str, Held]) -> dict[str, Held]:
        """Which of its blocks each client adds to. Every set of blocks gets `fewest` clients, or none.

        It is not enough that each block has so many: the sums of two could still differ by a single client.
        """
        groups: list[tuple[Held, list[str]]] = []
        for name in sorted(trained, key=lambda name: (-len(trained[name]), trained[name], name)):
            held = trained[name]
            if groups and (groups[-1][0] == held or len(groups[-1][1]) < self.fewest):
                self._join(groups, held, [name])
            else:
                groups.append((held, [name]))
        groups = [group for group in groups[:-1] if len(group[1]) >= self.fewest] + groups[-1:]
        if len(groups) > 1 and (lacking := self.fewest - len(groups[-1][1])) > 0:
            # The smallest clients need company, which the next larger ones give up blocks to keep.
            (held, larger), smallest = groups[-2], groups.pop()
            if _common(held, smallest[0]) and len(larger) - lacking >= self.fewest:
                groups[-1:] = [(held, larger[:-lacking]), (held, larger[-lacking:])]
            self._join(groups, *smallest)
        return dict(sorted((name, held) for held, names in groups if len(names) >= self.fewest for name in names))

    @staticmethod
    def _join(groups: list[tuple[Held, list[str]]], held: Held, names: list[str]) -> None:
        if shared := _common(groups[-1][0], held):
            groups[-1] = (shared, groups[-1][1] + names)
        else:
            groups.append((held, names))


def _common(first: Held, second: Held) -> Held:
    return tuple(block for block in first if block in second)
