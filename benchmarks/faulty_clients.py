"""Robust aggregation beside faulty clients: python benchmarks/faulty_clients.py FOLDER

Twenty clients train the 2NN on Fashion-MNIST, and four of them send their update times −10. Each model is scored on
the test images, beside the clean run: the mean, with no faulty client.
"""

import fashion

from fedcore import Job, simulate
from fedcore.api import RunError


def main() -> None:
    parser = fashion.parser(__doc__)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--partition", nargs="+", default=["iid", "dirichlet"])
    options = parser.parse_args()

    for partition in options.partition:
        for method, faulty in (("mean", 0), ("mean", 0.2), ("median", 0.2), ("trimmed_mean", 0.2), ("krum", 0.2)):
            job = Job(
                rounds=options.rounds,
                app=fashion.app("mlp"),
                train={"lr": 0.02, "batch_size": 64},
                aggregation={"method": method},
                simulation={"data": options.folder, "partition": partition, "clients": 20, "faulty": faulty},
            )
            try:
                result = f"{fashion.accuracy(simulate(job).model, options.folder):.1%}"
            except RunError as error:
                result = f"failed ({str(error).splitlines()[-1]})"
            print(f"{partition}, {method}, {faulty:.0%} faulty: {result}", flush=True)


if __name__ == "__main__":
    main()
