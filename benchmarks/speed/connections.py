"""One server with 1,000 clients over gRPC: python benchmarks/speed/connections.py

The server is `fedcore server run` in a process of its own, on loopback, started with the usual limit of 1,024 open
files. Each client enrols, and has its own TLS connection, identity, update and weight. They are stand-ins in one
process, which mask for real and train nothing. The final model is checked against the weighted mean in float64.
"""

import argparse
import sys

import torch
from sums import with_fedcore
from sums.deployment import deploy
from sums.work import Round


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, nargs="+", default=[1000])
    parser.add_argument("--parameters", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    print("| Clients | Rounds | Updates counted | Retries | Largest error | Server's CPU-seconds | Its peak memory |")
    print("|---" * 7 + "|")
    for clients in options.clients:
        work, rounds = Round(clients, options.parameters), options.rounds
        run = deploy(work, rounds, 0.05, [with_fedcore.outcome(work, number) for number in range(clients)])
        counted = sum(len(set(line["contributors"])) for line in run.history)
        retries = sum(line["retries"] for line in run.history)
        error = work.error([layer / rounds for layer in run.model])
        print(
            f"| {clients:,} | {len(run.history)} | {counted:,} of {rounds * clients:,} | {retries} | {error:.1e} "
            f"| {run.busy.seconds - run.idle.seconds:.1f} above idle "
            f"| {run.busy.peak / 1e6:.0f} MB against {run.idle.resident / 1e6:.0f} |",
            flush=True,
        )
        # The updates have entries past 3, so losing even the lightest would move the mean by more than this.
        if counted != rounds * clients or error > 1 / clients:
            sys.exit("A client was lost, or the model is wrong.")


if __name__ == "__main__":
    main()
