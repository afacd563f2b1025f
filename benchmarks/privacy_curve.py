"""Accuracy against ε on the stroke example: python benchmarks/privacy_curve.py

Run examples/stroke/prepare.py first. Every setting is at its default, and models are scored on the reference test
rows. Local noise uses plain sums, which give the same model as secure ones; distributed noise skips its masks.
"""

import argparse
import logging
import statistics
from pathlib import Path

import matplotlib
import pandas as pd
import torch
from sklearn.metrics import roc_auc_score

from fedcore import Job, simulate

EXAMPLE = Path(__file__).parent.parent / "examples" / "stroke"
PLAIN = {"aggregation.method": "mean"}
POOLED = PLAIN | {"simulation.clients": 1, "cohort.min_size": 1}
MODES = {
    "distributed noise": {"privacy.noise": "distributed", "simulation.masks": False},
    "local noise": PLAIN,
    "pooled DP-SGD": POOLED,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epsilon", type=float, nargs="+", default=[1, 0.5, 0.25])
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--plot", type=Path, default=Path("privacy-curve.png"))
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.getLogger("fedcore").setLevel(logging.ERROR)

    def measure(label: str, overrides: dict) -> list[float]:
        scores = [auroc(overrides | {"seed": seed}) for seed in range(options.runs)]
        print(f"{label}: mean {statistics.fmean(scores):.4f}, from {min(scores):.4f} to {max(scores):.4f}", flush=True)
        return scores

    reference = statistics.fmean(measure("pooled, without DP", POOLED))
    curves = {
        mode: {each: measure(f"{mode}, ε = {each:g}", extra | {"privacy.epsilon": each}) for each in options.epsilon}
        for mode, extra in MODES.items()
    }
    plot(curves, reference, options.plot)


def auroc(overrides: dict) -> float:
    job, patients = Job.load(EXAMPLE / "job.toml", overrides), EXAMPLE / "data" / "new_patients.csv"
    predictions, _ = job.app.predict(simulate(job).model, patients)
    return roc_auc_score(pd.read_csv(patients)[job.app.label], predictions["prediction"])


def plot(curves: dict[str, dict[float, list[float]]], reference: float, path: Path) -> None:
    matplotlib.use("agg")
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(6, 3.6), layout="constrained")
    axes.axhline(reference, color="grey", linestyle="--", label="pooled, without DP")
    for (mode, curve), marker in zip(curves.items(), "os^", strict=True):
        epsilons = sorted(curve)
        [line] = axes.plot(epsilons, [statistics.fmean(curve[each]) for each in epsilons], marker=marker, label=mode)
        lows, highs = ([pick(curve[each]) for each in epsilons] for pick in (min, max))
        axes.fill_between(epsilons, lows, highs, color=line.get_color(), alpha=0.15, linewidth=0)
    axes.set(xscale="log", xlabel="ε for the whole run", ylabel="AUROC", title="Stroke, 49 hospitals: mean and range")
    axes.set_xticks(epsilons, [f"{each:g}" for each in epsilons])
    axes.minorticks_off()
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    main()
