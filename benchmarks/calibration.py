"""Whether risks of early death after a stroke are calibrated under DP: python benchmarks/calibration.py FILE

FILE is the International Stroke Trial's table, as for examples/stroke. The clients are the countries with 100 or more
known outcomes. Each model is scored exactly on the run's own test rows, beside the score that the run released. The
masks are skipped, since they cancel.
"""

import argparse
import logging
import tempfile
from itertools import product
from pathlib import Path

import pandas as pd
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from fedcore import Job, simulate
from fedcore.simulation import population

COLUMNS = {
    "AGE": {"min": 16, "max": 100},
    "RSBP": {"min": 70, "max": 300},
    "RDELAY": {"min": 0, "max": 48},
    "SEX": {"values": ["F", "M"]},
    "RCONSC": {"values": ["F", "D", "U"]},
    "RATRIAL": {"values": ["N", "Y"]},
    "RVISINF": {"values": ["N", "Y"]},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--epsilon", type=float, nargs="+", default=[2, 3, 1000])
    parser.add_argument("--noise", choices=["distributed", "local"], default="distributed")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.getLogger("fedcore").setLevel(logging.ERROR)
    trial = pd.read_csv(options.file, usecols=[*COLUMNS, "COUNTRY", "ID14"], encoding="latin-1").dropna(subset="ID14")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trial.csv")
        trial[trial.groupby("COUNTRY")["ID14"].transform("size") >= 100].to_csv(path, index=False)
        for epsilon, seed in product(options.epsilon, range(options.runs)):
            job = Job(
                seed=seed,
                app={"name": "tabular", "label": "ID14", "columns": COLUMNS},
                privacy={"epsilon": epsilon, "noise": options.noise},
                simulation={"data": path, "split_by": "COUNTRY", "masks": False},
            )
            print(f"ε = {epsilon:g}, seed {seed}: {measure(job)}", flush=True)


def measure(job: Job) -> str:
    run = simulate(job)
    tests = [client.test.batch(torch.arange(len(client.test))) for client in population.load(job, None).values()]
    inputs, died = map(torch.cat, zip(*tests, strict=True))
    logits = run.model(inputs).detach()
    slope = LogisticRegression(C=1e9).fit(logits, died).coef_.item()
    released = "lost in the noise"
    if "auroc" in run.metrics:
        released = "{:.3f} ({:.3f} to {:.3f})".format(run.metrics["auroc"], *run.summary["intervals"]["auroc"])
    return (
        f"slope {slope:.2f}, predicted ÷ observed {logits.sigmoid().sum() / died.sum():.2f}, "
        f"AUROC {roc_auc_score(died, logits):.3f}, released {released}"
    )


if __name__ == "__main__":
    main()
