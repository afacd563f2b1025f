"""`[blocks]`: the parts of a model that a client can train without the rest, and who adds to which."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping

from fedcore.api.job import Job, smallest_sum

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
        self.names = tuple(groups)
        self._tensors = tuple(groups.values())

    def in_turn(self, round: int) -> list[int]:
        """The order in which clients take blocks. It is the same for all, so that they meet in the first ones."""
        count = len(self.names)
        return [(count - round - step) % count for step in range(count)]

    def tensors(self, blocks: Iterable[int]) -> list[str]:
        return [name for block in sorted(blocks) for name in self._tensors[block]]

    def is_valid(self, held: Held) -> bool:
        return bool(held) and list(held) == sorted(set(held)) and 0 <= held[0] <= held[-1] < len(self.names)

    def assign(self, trained: Mapping[str, Held]) -> dict[str, Held]:
        """Leaves out the blocks that too few have trained, and the clients who then have none."""
        counts = Counter(block for held in trained.values() for block in held)
        kept = {name: tuple(block for block in held if counts[block] >= self.fewest) for name, held in trained.items()}
        return {name: held for name, held in kept.items() if held}
