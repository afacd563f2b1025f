"""Weighs members' reports that a peer's shares did not open.

The server cannot read shares, and evidence would mean giving it keys. So it goes by numbers, and asks for no secret.
"""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from fedcore.trusted.secagg.manifest import Manifest


@dataclass(frozen=True)
class Verdict:
    guilty: list[str]
    disputes: dict[str, list[str]]
    """For each other member who reported any, the senders. Either side may be the one at fault."""


def weigh(
    complaints: Mapping[str, Collection[str]], manifest: Manifest, maskers: Collection[str], colluders: int
) -> Verdict:
    """A sender is guilty on the word of more members than may collude, and than its sum could have done without.

    One member's word is never enough, and those who could frame a peer could as well have stopped every sum.
    """
    graph = manifest.graph
    heard = {name: [peer for peer in graph.around(name, maskers) if peer != name] for name in complaints}
    named = {name: sorted({*complaints[name]}.intersection(peers)) for name, peers in heard.items()}
    guilty = [
        sender
        for sender, count in sorted(Counter(sender for senders in named.values() for sender in senders).items())
        if count > max(colluders, 1, len(graph.around(sender, manifest.points)) - graph.quorum)
    ]
    disputes = {name: senders for name, senders in sorted(named.items()) if senders and name not in guilty}
    return Verdict(guilty, {name: senders for name, senders in disputes.items() if not {*senders} & {*guilty}})
