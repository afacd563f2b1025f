"""What `[compression]` saves and costs: python benchmarks/compression.py FOLDER

Ten clients, dealt by Dirichlet(0.5), train the 2NN on Fashion-MNIST with secure sums. The bytes are those of every
message, keys and shares included.
"""

import fashion

from fedcore import Job, simulate

SETTINGS = [None, {"bits": 8}, {"bits": 4}, {"bits": 2}, {"rank": 8}, {"rank": 2}, {"rank": 8, "bits": 8}]


def main() -> None:
    parser = fashion.parser(__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    options = parser.parse_args()

    images, whole = fashion.app("mlp").load(options.folder), None
    for compression in SETTINGS:
        job = Job(
            rounds=options.rounds,
            app=fashion.app("mlp"),
            train={"lr": 0.02, "batch_size": 64, "steps": 20},
            compression=compression,
            simulation={"partition": "dirichlet", "clients": 10},
        )
        run = simulate(job, data=images)
        whole = whole or run.summary["traffic"]
        up, down = (whole[way] / run.summary["traffic"][way] for way in ("bytes_up", "bytes_down"))
        accuracy = fashion.accuracy(run.model, options.folder)
        print(f"{compression}: {accuracy:.1%}, {up:.1f} times fewer bytes up, {down:.1f} down", flush=True)


if __name__ == "__main__":
    main()
