"""Times one secure round, beside Flower's SecAgg+ and in large cohorts: python benchmarks/speed/secure_sum.py

Nothing is trained. A party's cost is the CPU time from a message's bytes to those of its answer, over the whole round:
the invitation, the scale sum and the update. A client's is a median over those who stay. Each result is checked
against the weighted mean in float64.
"""

import argparse
import sys
from dataclasses import dataclass
from statistics import median

import torch
from sums import with_fedcore
from sums.work import Round

from fedcore.trusted.secagg.manifest import ring_for, threshold

TOLERANCE = 1e-6
"""For each client, since a larger cohort has a coarser grid. The entries of an update are standard normal."""


@dataclass(frozen=True)
class Result:
    client: float
    server: float
    upload: float
    error: float


def measure(run, work: Round, **options) -> Result:
    mean, costs = run(work, **options)
    if not (error := work.error(mean)) < TOLERANCE * work.clients:
        sys.exit(f"{run.__module__} is off by {error:.1e} on {work}.")
    seconds, uploaded = (median(counts[each] for each in work.timed) for counts in (costs.seconds, costs.uploaded))
    return Result(seconds, costs.seconds[None], uploaded, error)


def row(work: str, result: str, target: str, met: bool) -> None:
    print(f"| {work} | {result} | {target} | {'yes' if met else 'no'} |", flush=True)


def beside_flower(dropouts: int) -> None:
    from sums import with_flower

    work = Round(20, 1_000_000, dropouts)
    runs = [measure(with_fedcore.run, work) for _ in range(2)]
    theirs = measure(with_flower.run, work, threshold=threshold(work.clients, 1, 3))
    runs += [measure(with_fedcore.run, work) for _ in range(2)]
    name = f"20 clients × 1M, {dropouts} dropouts"
    for party, target in (("client", 6), ("server", 30)):
        ours, flowers = median(getattr(run, party) for run in runs), getattr(theirs, party)
        result = f"{ours * 1000:,.0f} ms against Flower's {flowers * 1000:,.0f}: {flowers / ours:.1f} times faster"
        row(f"{name}: {party}", result, f"{target} times", flowers / ours >= target)
    share = runs[0].upload / theirs.upload
    result = f"{runs[0].upload:,.0f} bytes against Flower's {theirs.upload:,.0f}: {share:.5f}"
    row(f"{name}: upload", result, "half, to three places", round(share, 3) <= 0.5)


def at_scale(colluding: float) -> None:
    def sized(clients: int) -> tuple[Result, int]:
        work, cohort = Round(clients, 100_000, clients // 20), {"dropout": 0.05}
        cohort["colluders"] = max(round(colluding * clients), 1)
        sparse = ring_for(with_fedcore.contract_for(work, **cohort).job, clients)
        return measure(with_fedcore.run, work, **cohort), sparse.neighbours

    (small, few), (large, many) = sized(100), sized(1000)
    name = f"1,000 clients × 100k, 5% dropping, {f'{colluding:.0%} colluding' if colluding else 'one colluder'}"
    row(name, f"completes, within {large.error:.0e}; the server takes {large.server:.1f} s", "completes", True)
    result = (
        f"{large.client * 1000:.0f} ms with {many} neighbours; at 100 clients, {small.client * 1000:.0f} ms with "
        f"{few}: {large.client / small.client:.1f} times"
    )
    row(f"{name}: client", result, "at most 4 times", large.client <= 4 * small.client)


PARTS = {
    "flower": lambda: beside_flower(0),
    "flower-dropouts": lambda: beside_flower(2),
    "large": lambda: at_scale(0),
    "large-colluding": lambda: at_scale(0.05),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", nargs="+", choices=PARTS, default=list(PARTS))
    parts = parser.parse_args().part
    torch.set_num_threads(1)
    measure(with_fedcore.run, Round(3, 1000))  # Builds the message validators, which a process does once.
    print("| Work | Result | Target | Met |\n|---|---|---|---|")
    for part in parts:
        PARTS[part]()


if __name__ == "__main__":
    main()
