"""Every strategy × aggregation method × privacy mode × compression × synchronous or not: python benchmarks/pairings.py

Six clients fit a linear model for eight rounds, and the run is stopped and resumed half-way. A combination must be
refused before it starts, or end below 0.8 of the first loss. A synchronous one must also end on the bits of an
unbroken run.
"""

import logging
import statistics
import sys
from collections import Counter
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.support.pairings import EVERY, refusal, trial


def main() -> int:
    torch.set_num_threads(1)
    logging.getLogger("fedcore").setLevel(logging.ERROR)
    reasons, losses, failed = Counter[str](), [], 0
    for case in EVERY:
        if reason := refusal(case):
            reasons[reason.splitlines()[0]] += 1
            continue
        loss, is_same = trial(case)
        losses.append(loss)
        if not loss < 0.8 or is_same is False:
            failed += 1
            print(f"FAILED {' + '.join(case)}: loss {loss:.2f}, the same after a resume: {is_same}", flush=True)
    for reason, count in reasons.most_common():
        print(f"{count:5} refused: {reason}")
    print(f"{len(EVERY):,} combinations: {reasons.total():,} refused, {len(losses)} run, and {failed} of those failed.")
    print(f"The last loss over the first: median {statistics.median(losses):.2f}, worst {max(losses):.2f}.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
