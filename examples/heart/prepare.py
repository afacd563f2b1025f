"""Turns the UCI Heart Disease files into a table for each hospital, and one of held-out patients."""

import argparse
from pathlib import Path

import pandas as pd

HOSPITALS = ["cleveland", "hungarian", "switzerland", "va"]
COLUMNS = ["age", "sex", "cp", "trestbps", "chol", "fbs", "restecg", "thalach", "exang", "oldpeak"]
STORED = [*COLUMNS, "slope", "ca", "thal", "num"]


def prepare(source: Path, out: Path) -> None:
    tables = {
        name: pd.read_csv(source / f"processed.{name}.data", names=STORED, dtype=str, keep_default_na=False)
        for name in HOSPITALS
    }
    out.mkdir(parents=True, exist_ok=True)
    held_out = []
    for name, stored in tables.items():
        table = stored[COLUMNS].assign(disease=(stored["num"].astype(float) > 0).astype(int))
        test = table.index % 4 == 3
        table[~test].to_csv(out / f"{name}.csv", index=False)
        held_out.append(table[test].assign(hospital=name))
    pd.concat(held_out).to_csv(out / "new_patients.csv", index=False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="the folder that holds processed.cleveland.data and the other three")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "data", help="where to write the tables")
    arguments = parser.parse_args()
    try:
        prepare(arguments.source, arguments.out)
    except (OSError, ValueError) as error:
        parser.error(f"{error}\nThe README beside this script says where to get the data.")
    print(f"Wrote {len(HOSPITALS)} hospitals' tables and new_patients.csv to {arguments.out}")
