"""Clients that vanish, beside a steady run: python benchmarks/churn.py FOLDER

The clients hold Dirichlet(0.5) parts of Fashion-MNIST and train a small MLP under secure aggregation, with real keys
and masks. In each attempt at a round, each client vanishes with a chance of 30%, at any stage of the protocol. The
last model is scored on the test images.
"""

import statistics

import fashion

from fedcore import Job, simulate


def main() -> None:
    parser = fashion.parser(__doc__)
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--clients", type=int, default=250)
    parser.add_argument("--size", type=int, default=10)
    parser.add_argument("--dropout", type=float, default=0.3)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    options = parser.parse_args()

    scores = {0.0: [], options.dropout: []}
    for seed in options.seeds:
        for dropout, each in scores.items():
            job = Job(
                rounds=options.rounds,
                seed=seed,
                app=fashion.small_mlp(0),
                # A falling rate, so that the last model does not depend on the luck of the last cohort.
                train={"lr": 0.1, "momentum": 0, "schedule": "cosine"},
                cohort={"size": options.size},
                simulation={
                    "data": options.folder,
                    "partition": "dirichlet",
                    "clients": options.clients,
                    "dropout": dropout,
                },
            )
            run = simulate(job)
            each.append(fashion.accuracy(run.model, options.folder))
            updates, retries = (sum(line[key] for line in run.history) for key in ("clients", "retries"))
            course = f"{updates} updates, {retries} retries, {run.summary['skipped_rounds']} rounds skipped"
            print(f"seed {seed}, {dropout:.0%} vanish: {each[-1]:.2%}, {course}", flush=True)
    steady, churned = map(statistics.fmean, scores.values())
    print(f"Steady {steady:.2%}, with churn {churned:.2%}: {100 * (churned - steady):+.2f} points")


if __name__ == "__main__":
    main()
