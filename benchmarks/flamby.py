"""Runs FLamby's two tabular tasks, with its splits, at fedcore's defaults: python benchmarks/flamby.py DATA

DATA holds heart/ and tcga_brca/; docs/benchmarks.md says where to get their files. Each client trains on all of its
training rows, and the model is scored outside fedcore on the pooled test rows.
"""

import argparse
import statistics
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.model_selection import train_test_split

from fedcore import Job, simulate

HOSPITALS = ["cleveland", "hungarian", "switzerland", "va"]
HEART_COLUMNS = ["age", "sex", "cp", "trestbps", "chol", "fbs", "restecg", "thalach", "exang", "oldpeak"]

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Task:
    metric: str
    app: dict[str, Any]
    table: pd.DataFrame
    """With the columns `client` and `test`."""
    score: Callable[[pd.DataFrame, Floats], float]


def heart(folder: Path) -> Task:
    """Ten columns, complete rows only, and 34% of each hospital's rows for testing. A 0 is taken at face value."""
    tables = []
    for name in HOSPITALS:
        stored = pd.read_csv(folder / f"processed.{name}.data", header=None, na_values="?")
        table = stored.iloc[:, :10].set_axis(HEART_COLUMNS, axis=1).assign(disease=(stored[13] > 0).astype(int))
        table = table.dropna().reset_index(drop=True)
        # Switzerland has one patient without the disease, which is too few to stratify by.
        strata = table["disease"] if table["disease"].value_counts().min() > 2 else None
        _, test = train_test_split(table.index, train_size=0.66, test_size=1 - 0.66, random_state=43, stratify=strata)
        tables.append(table.assign(client=name, test=table.index.isin(test)))
    columns: dict[str, Any] = {name: {} for name in HEART_COLUMNS}
    columns |= {"cp": {"values": [1, 2, 3, 4]}, "restecg": {"values": [0, 1, 2]}}
    return Task("accuracy", {"label": "disease", "columns": columns}, pd.concat(tables), accuracy)


def tcga_brca(folder: Path) -> Task:
    """All 39 columns, as the numbers that FLamby made of them."""
    patients = pd.read_csv(folder / "brca.csv")
    table = patients.merge(pd.read_csv(folder / "train_test_split.csv"), on="pid")
    table = table.assign(client=table["fold2"].str[-1], test=table["fold"] == "test")
    columns: dict[str, Any] = {name: {} for name in patients.columns.drop(["pid", "E", "T"])}
    return Task("C-index", {"objective": "survival", "label": "E", "time": "T", "columns": columns}, table, harrell)


TASKS = {"heart": heart, "tcga_brca": tcga_brca}


def accuracy(test: pd.DataFrame, chances: Floats) -> float:
    return float(((chances > 0.5) == test["disease"]).mean())


def harrell(test: pd.DataFrame, risks: Floats) -> float:
    """Over every pair in which one patient is known to have had the event first. A tie in risk counts as half."""
    times, events = test["T"].to_numpy(), test["E"].to_numpy() == 1
    first = events[:, None] & ((times[:, None] < times) | ((times[:, None] == times) & ~events))
    return float((np.sign(risks[:, None] - risks)[first].mean() + 1) / 2)


def run(task: Task, seed: int, **options: Any) -> float:
    """`options` are further tables of the job."""
    test = task.table[task.table["test"]]
    with tempfile.TemporaryDirectory() as folder:
        train_path, test_path = Path(folder, "train.csv"), Path(folder, "test.csv")
        task.table[~task.table["test"]].to_csv(train_path, index=False)
        test.to_csv(test_path, index=False)
        app = {"name": "tabular", "test_fraction": 0, **task.app}
        job = Job(seed=seed, app=app, simulation={"data": train_path, "split_by": "client"}, **options)
        predictions, _ = job.app.predict(simulate(job).model, test_path)
    return task.score(test, np.array(predictions["prediction"]))


def cross_validate(task: Task) -> float:
    """The mean score over four folds of the training rows. Defaults are chosen on this, never on the test rows."""
    train = task.table[~task.table["test"]]
    folds = np.random.default_rng(0).permutation(len(train)) % 4
    return statistics.fmean(run(replace(task, table=train.assign(test=folds == fold)), fold) for fold in range(4))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds heart/ and tcga_brca/")
    parser.add_argument("--seeds", type=int, default=5, help="how many seeds to run, counting from 0")
    parser.add_argument("--cross-validate", action="store_true", help="also score four folds of the training rows")
    arguments = parser.parse_args()
    if arguments.seeds < 1:
        parser.error("--seeds must be at least 1.")
    try:
        tasks = {name: read(arguments.data / name) for name, read in TASKS.items()}
    except OSError as error:
        parser.error(f"{error}\ndocs/benchmarks.md says where to get the data.")
    for name, task in tasks.items():
        scores, test = [run(task, seed) for seed in range(arguments.seeds)], task.table["test"]
        print(f"{name}: {task.table['client'].nunique()} clients, {(~test).sum()} training and {test.sum()} test rows")
        print(f"  {task.metric} {statistics.fmean(scores):.3f}, from {min(scores):.3f} to {max(scores):.3f}")
        print("  by seed:", *(f"{score:.4f}" for score in scores))
        if arguments.cross_validate:
            print(f"  cross-validated on the training rows: {cross_validate(task):.3f}")


if __name__ == "__main__":
    main()
