"""A deployed server's peak memory with 10 and with 100 clients: python benchmarks/speed/server_memory.py

The server is `fedcore server run` in a process of its own, on loopback, with secure aggregation. Idle is the same
command with no job and no client. Stand-ins send one shared update under real masks, all at the same moment; the job
allows for no dropouts, so that they have few masks to make. The final model is checked. It needs Linux, and memory and
disk for one upload from each client.
"""

import argparse
import sys

import numpy as np
import torch
from sums import with_fedcore
from sums.deployment import deploy
from sums.work import Round

TARGET = 6


def measure(work: Round) -> tuple[int, int]:
    """The server's resident bytes when idle, and at their peak."""
    # A second round shows anything that is kept from the first, but with 100 clients it moves 8 GB more.
    rounds = 2 if work.clients <= 10 else 1
    run = deploy(work, rounds, 0, [with_fedcore.outcome(work, 0)] * work.clients)
    if not np.allclose(np.concatenate(run.model), rounds * np.concatenate(work.update(0)), atol=1e-4):
        sys.exit("The model is wrong.")
    return run.idle.resident, run.busy.peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, nargs="+", default=[10, 100])
    parser.add_argument("--parameters", type=int, default=10_000_000)
    options = parser.parse_args()
    torch.set_num_threads(1)
    print("| Work | Result | Target | Met |\n|---|---|---|---|")
    for clients in options.clients:
        idle, peak = measure(Round(clients, options.parameters))
        models = (peak - idle) / (4 * options.parameters)
        work = f"Server memory, {options.parameters:,} parameters, {clients} clients"
        result = f"{models:.1f} models above idle ({peak / 1e6:.0f} MB against {idle / 1e6:.0f})"
        print(f"| {work} | {result} | at most {TARGET} | {'yes' if models <= TARGET else 'no'} |", flush=True)


if __name__ == "__main__":
    main()
