"""`[blocks]`: the parts of a model that a client can train without the rest, and who adds to which."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping

from fedcore.api.job import Job, smallest_sum
from fedcore.api.randomness import derive_seed

Held = tuple[int, ...]
"""Some blocks, by their numbers, in order."""


class Blocks:
    """A block is one item of a numbered list of layers, such as "transformer.h.0", or else one layer."""

    def __init__(self, job: Job, trainable: Iterable[str]) -> None:
        assert job.blocks is not None
        self.fewest = max(job.blocks.min_clients or 0, smallest_sum(job))
        """No block is summed over fewer clients than this."""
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
        """Leaves out the blocks that too few have trained, and the clients who then have none."""
        counts = Counter(block for held in trained.values() for block in held)
        kept = {name: tuple(block for block in held if counts[block] >= self.fewest) for name, held in trained.items()}
        return {name: held for name, held in kept.items() if held}
