"""NIID-Bench's Dirichlet(0.5) row (Li et al., 2022): python benchmarks/niid_bench.py FOLDER

Ten clients train its small CNN by SGD at a rate of 0.01, with momentum 0.9 and batches of 64, under secure
aggregation. Its schedule is --rounds 50 --epochs 10. As there, the result is the best round's test accuracy.
"""

import sys
from pathlib import Path

import fashion

from fedcore import Job, Strategy, simulate
from fedcore_strategies import FedAvg, FedProx, Scaffold

STRATEGIES = {"fedavg": FedAvg, "fedprox": FedProx, "scaffold": Scaffold}


def main() -> None:
    parser = fashion.parser(__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--strategy", nargs="+", choices=STRATEGIES, default=list(STRATEGIES))
    options = parser.parse_args()
    train = {"lr": 0.01, "momentum": 0.9, "weight_decay": 1e-5, "batch_size": 64, "epochs": options.epochs}
    simulation = {"data": options.folder, "partition": "dirichlet", "alpha": 0.5, "clients": 10}

    for name in options.strategy:
        strategy, app = scored(STRATEGIES[name], options.folder), fashion.app("cnn")
        run = simulate(Job(rounds=options.rounds, app=app, strategy=strategy, train=train, simulation=simulation))
        best = max(run.history, key=lambda line: line["measures"]["accuracy"])
        print(f"{name}: {best['measures']['accuracy']:.2%} at best, in round {best['round']}", flush=True)


def scored(kind: type[Strategy], folder: Path) -> Strategy:
    """The strategy, with each round's model scored on the test images."""
    model = fashion.app("cnn").model()

    class Scored(kind):
        def measure(self, params, state, aggregate):
            model.load_state_dict(params)
            accuracy = fashion.accuracy(model, folder)
            print(f"{kind.__name__}, round {aggregate.round}: {accuracy:.2%}", file=sys.stderr)
            return {"accuracy": accuracy}

    return Scored()


if __name__ == "__main__":
    main()
