"""A round of 1,000 clients out of 10,000, and out of a million: python benchmarks/speed/population.py

`simulate` deals one table to the clients, four rows each, and skips the masks. The model is the tabular MLP. A round's
time is the median of the CPU time between two updates of the model; the set-up is all that comes before the first. The
smaller population runs before and after the larger, and each run has a process of its own, for the sake of its memory.
"""

import argparse
import logging
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from statistics import median

import torch
from contenders.clocked import ClockedFedAvg, ClockedScaffold, round_ends
from contenders.with_fedcore import App
from contenders.works import tabular
from simulation import positive
from torch.utils.data import TensorDataset

from fedcore import Job, simulate

ROWS, TARGET = 4, 1.5

CASES = {
    "plain": {},
    "folder": {},
    "private": {"privacy": {"unit": "client", "noise": "central", "epsilon": 8, "delta": 1e-7, "max_rounds": 2}},
    "scaffold": {"strategy": ClockedScaffold()},
}
"""Only "folder" keeps a run folder."""


def measure(case: str, clients: int, cohort: int, rounds: int) -> tuple[float, float, float]:
    """The CPU-seconds of a round and of the set-up, and the megabytes that the run adds to its data."""
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    app, work = App(test_fraction=0), tabular(1, rows=1000)
    app._work = work
    table = TensorDataset(*(part.repeat_interleave(-(-ROWS * clients // 1000), 0) for part in work.clients[0]))
    tables = {"cohort": {"size": cohort}, "simulation": {"clients": clients, "masks": False}}
    job = Job(app=app, rounds=rounds, train={"lr": work.lr}, **tables, **{"strategy": ClockedFedAvg()} | CASES[case])
    before, started = peak_megabytes(), time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        run = simulate(job, data=table, out=folder if case == "folder" else None)
    counted = [line["clients"] for line in run.history]
    if counted != [cohort] * rounds or not work.mean_loss(run.model) < work.mean_loss(work.first):
        sys.exit(f"The {case} run of {clients:,} clients fell short, or did not lower the loss.")
    ends = [end.cpu for end in round_ends(rounds)]
    return median(end - start for start, end in pairwise(ends)), ends[0] - started, peak_megabytes() - before


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", nargs="+", choices=CASES, default=["plain"])
    parser.add_argument("--clients", type=positive, nargs=2, default=[10_000, 1_000_000])
    parser.add_argument("--cohort", type=positive, default=1000)
    parser.add_argument("--rounds", type=positive, default=20)
    options = parser.parse_args()
    few, many = options.clients
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["fedcore.simulation.run"])
    print(f"| Case | A round of {few:,} | Of {many:,} | Ratio | Target | Set-up | Memory |\n" + "|---" * 7 + "|")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for case in options.case:
            before, large, after = (
                pool.submit(measure, case, clients, options.cohort, options.rounds).result()
                for clients in (few, many, few)
            )
            small = (before[0] + after[0]) / 2
            print(
                f"| {case} | {1000 * small:.0f} ms | {1000 * large[0]:.0f} ms | {large[0] / small:.2f} "
                f"| {TARGET}: {'met' if large[0] / small <= TARGET else 'missed'} "
                f"| {after[1]:.1f} s, {large[1]:.1f} s | {after[2]:,.0f} MB, {large[2]:,.0f} MB |",
                flush=True,
            )


if __name__ == "__main__":
    main()
