"""Two Dask workers against one, on the small CNN: python benchmarks/speed/workers.py

This one takes wall time, so it needs two idle cores. A round's time is the median between two updates of the model, and
the set-up is the rest of the run. Each figure is the median of several runs, which take turns.
"""

import argparse
import logging
import sys
import time
from itertools import pairwise
from statistics import median

import torch
from contenders import with_fedcore, works
from contenders.clocked import ClockedFedAvg, round_ends
from simulation import gap, positive
from torch import nn

TARGET, MOST_GAP = 1.6, 1e-3
WAYS = {"no cluster": {}, "1 worker": {"workers": 1}, "2 workers": {"workers": 2}}


def measure(work: works.Work, rounds: int, simulation: dict[str, int]) -> tuple[float, float, nn.Module]:
    """The seconds of a round and of the set-up, and the model."""
    started = time.perf_counter()
    model = with_fedcore.run(work, rounds, strategy=ClockedFedAvg(), simulation=simulation)
    each = median(end.wall - start.wall for start, end in pairwise(round_ends(rounds)))
    return each, time.perf_counter() - started - rounds * each, model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=positive, default=12)
    parser.add_argument("--repeats", type=positive, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    work = works.cnn()
    turns = [[measure(work, options.rounds, way) for way in WAYS.values()] for _ in range(options.repeats)]
    print("| Way | A round | Set-up | Gap from the model with no cluster |\n|---|---|---|---|")
    seconds, gaps = {}, {}
    for name, runs in zip(WAYS, zip(*turns, strict=True), strict=True):
        rounds, set_ups, models = zip(*runs, strict=True)
        seconds[name], gaps[name] = median(rounds), max(gap(work, model, turns[0][0][2]) for model in models)
        print(f"| {name} | {1000 * seconds[name]:.0f} ms | {median(set_ups):.1f} s | {gaps[name]:.0e} |")
    for name in ("1 worker", "no cluster"):
        ratio = seconds[name] / seconds["2 workers"]
        print(f"\nAgainst {name}: {ratio:.2f} times as fast; {TARGET} is {'met' if ratio >= TARGET else 'missed'}.")
    if max(gaps.values()) > MOST_GAP:
        sys.exit("The models differ.")


if __name__ == "__main__":
    main()
