"""Times `simulate` at ten times the rounds, rows, parameters and clients: python benchmarks/speed/scaling.py

The work is the tabular MLP. The smaller and the larger run take turns on one thread, and a figure is the median of
their CPU-seconds. A ratio under ten means that fixed costs matter in the smaller run.
"""

import argparse
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from statistics import median

import torch
from contenders import with_fedcore
from contenders.works import Work, tabular, timed
from simulation import positive

from fedcore_strategies.fedavg import FedAvg

COHORTS = {"mean": 100, "secure": 5}
"""The clients in a round, for each method of aggregation."""
ROUNDS = 5

round_ends: list[float] = []


class Clocked(FedAvg):
    def update(self, *arguments):
        round_ends.append(time.process_time())
        return super().update(*arguments)


@dataclass(frozen=True)
class Growth:
    what: str
    small: dict[str, int]
    """The smaller size, for each method."""
    seconds: Callable[[str, int], float]
    """From the method and the size."""
    limit: float = 12


def train(method: str, work: Work, rounds: int) -> float:
    round_ends.clear()
    run = partial(with_fedcore.run, method=method, strategy=Clocked(), cohort={"size": COHORTS[method]})
    model, seconds = timed(run, work, rounds)
    if len(round_ends) < rounds or not work.mean_loss(model) < work.mean_loss(work.first):
        sys.exit(f"A run of {rounds} rounds with the method {method} fell short, or did not lower the loss.")
    return seconds


def by_rounds(method: str, rounds: int) -> float:
    return train(method, tabular(COHORTS[method]), rounds)


def by_rows(method: str, rows: int) -> float:
    return train(method, tabular(COHORTS[method], rows=rows), ROUNDS)


def by_parameters(method: str, parameters: int) -> float:
    # A hidden unit has 30 weights in, a bias and a weight out.
    return train(method, tabular(COHORTS[method], hidden=parameters // 32), ROUNDS)


def by_population(method: str, clients: int) -> float:
    """The set-up reads every client, so only the rounds that follow the first are counted."""
    train(method, tabular(clients), ROUNDS + 1)
    return round_ends[-1] - round_ends[-1 - ROUNDS]


GROWTHS = {
    "rounds": Growth("rounds", {"mean": 30, "secure": 5}, by_rounds),
    "rows": Growth("rows a client", dict.fromkeys(COHORTS, 64), by_rows),
    "parameters": Growth("parameters", dict.fromkeys(COHORTS, 9600), by_parameters),
    "population": Growth("population, without set-up", dict.fromkeys(COHORTS, 1000), by_population, limit=1.5),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--grow", nargs="+", choices=GROWTHS, default=list(GROWTHS))
    parser.add_argument("--method", nargs="+", choices=COHORTS, default=list(COHORTS))
    parser.add_argument("--repeats", type=positive, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    print("| Aggregation | Ten times the | CPU-seconds | Ratio | Target | |\n|---|---|---|---|---|---|")
    for method in options.method:
        by_rounds(method, 1)
        for growth in map(GROWTHS.get, options.grow):
            sizes = (growth.small[method], 10 * growth.small[method])
            pairs = [[growth.seconds(method, size) for size in sizes] for _ in range(options.repeats)]
            small, large = map(median, zip(*pairs, strict=True))
            print(
                f"| {method}, {COHORTS[method]} clients a round | {growth.what}: {sizes[0]:,} to {sizes[1]:,} "
                f"| {small:.2f} to {large:.2f} | {large / small:.1f} | at most {growth.limit} "
                f"| {'met' if large / small <= growth.limit else 'missed'} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
