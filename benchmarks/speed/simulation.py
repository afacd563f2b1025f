"""Times simulated rounds in fedcore, Flower, pfl and a plain loop: python benchmarks/speed/simulation.py

Each gets the same module, first weights, data and settings, shuffles, and evaluates nothing. They take turns on one
thread. A figure is the median of whole runs, set-up included. A run has a job's usual 30 rounds, or as many as fit in
about 1.5 CPU-seconds. `make bench` installs pfl.
"""

import argparse
import sys
from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from statistics import median

import torch
from contenders import plain, works
from contenders.works import Work, timed
from torch import nn
from torch.nn.utils import parameters_to_vector

Contender = Callable[[Work, int], nn.Module]

WORKS = {"tabular": (works.tabular, 50), "2nn": (works.two_nn, 5), "cnn": (works.cnn, 1.2)}
"""Each work, and how many times faster than the faster peer fedcore should be."""
CONTENDERS = {
    "fedcore": ("fedcore", "with_fedcore", "run"),
    "unbatched": ("fedcore, `batching = false`", "with_fedcore", "run_unbatched"),
    "flower": ("Flower, in-process", "with_flower", "run"),
    "pfl": ("pfl", "with_pfl", "run"),
    "plain": ("plain loop", "plain", "run"),
}
PEERS = ("flower", "pfl")
USUAL_ROUNDS = 30
RUN_SECONDS = 1.5
FULL_BATCH_GAP = 1e-3
SHUFFLED_GAPS = 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--contender", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--repeats", type=positive, default=3)
    parser.add_argument("--rounds", type=positive, help="gives every contender's runs this many rounds")
    options = parser.parse_args()
    torch.set_num_threads(1)
    contenders = {name: load(name) for name in options.contender}

    print("| Work | Contender | Updates per CPU-second | Range | Rounds a run | Gap, full batches | Gap, shuffled |")
    print("|---|---|---|---|---|---|---|")
    verdicts = []
    for make, target in map(WORKS.get, options.work):
        speeds = compare(work := make(), contenders, options.repeats, options.rounds)
        if "fedcore" in speeds and (peers := [name for name in PEERS if name in speeds]):
            peer = max(peers, key=speeds.get)
            ratio = speeds["fedcore"] / speeds[peer]
            verdict = "met" if ratio >= target else "missed"
            verdicts.append(f"| {work.title} | {CONTENDERS[peer][0]} | {ratio:.2f} | {target} | {verdict} |")
    if verdicts:
        print("\n| Work | Faster peer | fedcore, times as fast | Target | |\n|---|---|---|---|---|")
        print(*verdicts, sep="\n")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def load(name: str) -> Contender:
    _, module, function = CONTENDERS[name]
    try:
        return getattr(import_module(f"contenders.{module}"), function)
    except ModuleNotFoundError as error:
        sys.exit(f"{name}: {error}.\nRun `make bench`, which installs it, or leave it out with --contender.")


def compare(work: Work, contenders: dict[str, Contender], repeats: int, rounds: int | None) -> dict[str, float]:
    """Prints a row for each contender, and returns its client updates per CPU-second."""
    full = check_full_batches(work, contenders)
    warm_ups = {name: timed(run, work, 1) for name, run in contenders.items()}
    shuffled = check_shuffled(work, {name: model for name, (model, _) in warm_ups.items()})
    lengths = {name: rounds or run_length(run, work, warm_ups[name][1]) for name, run in contenders.items()}
    speeds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, run in contenders.items():
            _, seconds = timed(run, work, lengths[name])
            speeds[name].append(lengths[name] * len(work.clients) / seconds)
    for name, each in speeds.items():
        print(
            f"| {work.title} | {CONTENDERS[name][0]} | {median(each):,.1f} | {min(each):,.0f} to {max(each):,.0f} "
            f"| {lengths[name]} | {full[name]:.0e} | {shuffled[name]:.3f} |",
            flush=True,
        )
    return {name: median(each) for name, each in speeds.items()}


def run_length(run: Contender, work: Work, one_round: float) -> int:
    """How many rounds fit in RUN_SECONDS. A short trial may be mostly set-up, so a longer one follows it."""
    rounds, seconds = 1, one_round
    while (fitting := min(max(round(rounds * RUN_SECONDS / seconds), 1), USUAL_ROUNDS)) > 2 * rounds:
        rounds, seconds = fitting, timed(run, work, fitting)[1]
    return fitting


def check_full_batches(work: Work, contenders: dict[str, Contender]) -> dict[str, float]:
    """With one batch an epoch the order of rows cannot matter, so two rounds must give the plain loop's model.

    The clients are made unequal, so that their weights in the mean are checked too.
    """
    clients = [(inputs[3 * n :], targets[3 * n :]) for n, (inputs, targets) in enumerate(work.clients[:8])]
    work = replace(work, clients=clients, batch_size=len(clients[0][1]), epochs=2)
    models = {name: run(work, 2) for name, run in contenders.items()}
    return require_near(work, models, plain.run(work, 2), FULL_BATCH_GAP)


def check_shuffled(work: Work, models: dict[str, nn.Module]) -> dict[str, float]:
    """After a round of the timed work, a model may differ from the plain loop's about as another shuffle's does."""
    reference = plain.run(work, 1)
    return require_near(work, models, reference, SHUFFLED_GAPS * gap(work, plain.run(work, 1), reference))


def require_near(work: Work, models: dict[str, nn.Module], reference: nn.Module, limit: float) -> dict[str, float]:
    gaps = {name: gap(work, model, reference) for name, model in models.items()}
    for name, value in gaps.items():
        if not value <= limit:
            place = f"{work.title}, batches of {work.batch_size}"
            sys.exit(f"{place}: {name} is {value:.1e} from the plain loop's model, and the limit is {limit:.1e}.")
    return gaps


def gap(work: Work, model: nn.Module, reference: nn.Module) -> float:
    """The distance between two models, as a part of how far training moved the reference."""
    first, given, expected = (
        parameters_to_vector(tensor.detach().contiguous() for tensor in each.parameters())
        for each in (work.first, model, reference)
    )
    return float((given - expected).norm() / (expected - first).norm())


if __name__ == "__main__":
    main()
