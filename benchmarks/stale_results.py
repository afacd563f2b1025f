"""Asynchronous against synchronous rounds, on the virtual clock: python benchmarks/stale_results.py FOLDER

The clients hold Dirichlet(0.5) parts of Fashion-MNIST and train a small MLP. Their speeds are spread tenfold. Each way
of running has the same devices, and calls the same number of clients to train at once. Its server rate is tuned on
seed 0 with plain sums, and it is then timed on other seeds under secure aggregation. The deadline is the median
client's time for a round.

Each round's model is scored on all the clients' test rows. The target is "first" reached as `simulation.target` has it.
That favours many small, noisy rounds, so it is also timed until "held": until the mean score over the last three
synchronous cohorts' worth of updates reaches it. The rates are tuned for that.
"""

import math
import statistics
from dataclasses import dataclass
from functools import cache
from itertools import product
from pathlib import Path

import fashion

from fedcore import Job
from fedcore.server.machine import first_state
from fedcore.simulation import population
from fedcore.simulation.baselines import score_model
from fedcore.simulation.clock import TimedFederation
from fedcore.simulation.devices import device_of
from fedcore.storage.runs import Traffic
from fedcore.trusted.examples import pooled
from fedcore.trusted.work.workspace import Workspace

WAYS = ("synchronous", "deadline", "asynchronous")
KINDS = ("first", "held")
MOST_UPDATES = 2000


@dataclass(frozen=True)
class Mark:
    seconds: float
    rounds: int
    updates: int

    def __str__(self) -> str:
        return f"{self.seconds:,.0f} s, {self.rounds} rounds, {self.updates:,} updates"


def main() -> None:
    parser = fashion.parser(__doc__)
    parser.add_argument("--target", type=float, default=0.78)
    parser.add_argument("--clients", type=int, default=250)
    parser.add_argument("--at-once", type=int, default=30)
    parser.add_argument("--buffer", type=int, default=5)
    parser.add_argument("--speed", type=float, nargs=2, default=[10, 100], help="examples a second")
    parser.add_argument("--rates", type=float, nargs="+", default=[1.5, 1, 2, 3])
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    options = parser.parse_args()

    rates = {way: tune(options, way) for way in WAYS}
    results = {way: [] for way in WAYS}
    for seed in options.seeds:
        for way in WAYS:
            results[way].append(marks := race(options, way, rates[way], seed, "secure"))
            print(f"seed {seed}, {way}, rate {rates[way]:g}: {describe(marks)}", flush=True)
    for way, kind in product(WAYS[:-1], KINDS):
        pairs = list(zip(results[way], results["asynchronous"], strict=True))
        if all(kind in marks for pair in pairs for marks in pair):
            ratios = [slow[kind].seconds / fast[kind].seconds for slow, fast in pairs]
            each = ", ".join(f"{ratio:.2f}" for ratio in ratios)
            print(f"{way} / asynchronous, {kind}: {statistics.geometric_mean(ratios):.2f} times as long ({each})")


def describe(marks: dict[str, Mark]) -> str:
    return "; ".join(f"{kind} {marks.get(kind, 'not in time')}" for kind in KINDS)


def tune(options, way: str) -> float:
    best_rate, best = options.rates[0], math.inf
    for rate in options.rates if len(options.rates) > 1 else ():
        marks = race(options, way, rate, 0, "mean", limit=best)
        print(f"tuning {way}, rate {rate:g}: {describe(marks)}", flush=True)
        if "held" in marks:
            best_rate, best = rate, marks["held"].seconds
    return best_rate


def race(options, way: str, rate: float, seed: int, method: str, limit: float = math.inf) -> dict[str, Mark]:
    """As `simulate` would run it, but it stops once the target is held, or after `limit` virtual seconds."""
    clients = clients_of(options.folder, options.clients, seed)
    settings = {
        "rounds": MOST_UPDATES,
        "seed": seed,
        "app": fashion.small_mlp(0.05),
        "train": {"lr": 0.05, "momentum": 0, "batch_size": 32},
        "strategy": {"name": "fedbuff", "lr": rate, "power": 1},
        "aggregation": {"method": method},
        "evaluation": {"every": MOST_UPDATES},  # Scoring on the clients would only slow the synchronous rounds.
        "simulation": {"devices": {"speed": options.speed}},
    }
    job = Job(**settings)
    work = [device_of(job, name).seconds_for(job, "update", data) for name, data in clients.items()]
    cohorts = {
        "synchronous": {"size": options.at_once},
        "deadline": {"size": options.at_once, "deadline": statistics.median(work)},
        "asynchronous": {"size": options.buffer, "concurrency": options.at_once, "asynchronous": True},
    }
    workspace = Workspace(Job(**settings, cohort=cohorts[way]))
    test, scores, marks = pooled([data.test for data in clients.values()]), [], {}
    for ended in TimedFederation(workspace, clients, first_state(workspace.contract), {}, Traffic()).rounds():
        record = ended.record
        if record.clock > limit or len(scores) > MOST_UPDATES:
            break
        if record.clients:
            scores += [score_model(workspace, ended.state.model, test)["accuracy"]] * record.clients
            for kind, score in zip(KINDS, (scores[-1], statistics.fmean(scores[-3 * options.at_once :])), strict=True):
                if score >= options.target:
                    marks.setdefault(kind, Mark(record.clock, record.round, len(scores)))
        if "held" in marks:
            break
    return marks


@cache
def clients_of(folder: Path, count: int, seed: int) -> population.Population:
    simulation = {"data": folder, "partition": "dirichlet", "clients": count}
    return population.load(Job(seed=seed, app=fashion.small_mlp(0.05), simulation=simulation))


if __name__ == "__main__":
    main()
