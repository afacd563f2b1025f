"""Turns the International Stroke Trial's table into one of training patients, and one of held-out patients."""

import argparse
from pathlib import Path

import pandas as pd

FILE_NAMES = ["IST_corrected.csv", "ist.csv", "ist.csv.gz"]
COLUMNS = ["HOSPNUM", "AGE", "RSBP", "RDELAY", "SEX", "RCONSC", "RSLEEP", "RATRIAL", "RCT", "RVISINF", "STYPE"]
COLUMNS += [f"RDEF{number}" for number in range(1, 9)]
DEAD_OR_DEPENDENT = {"1": 1, "2": 1, "3": 0, "4": 0}
LEAST_PATIENTS = 100


def prepare(source: Path, out: Path) -> None:
    if source.is_dir():
        source = next((source / name for name in FILE_NAMES if (source / name).exists()), source / FILE_NAMES[0])
    # The original's free text is not UTF-8. The columns used here are ASCII, which Latin-1 reads from either copy.
    trial = pd.read_csv(source, usecols=[*COLUMNS, "OCCODE"], dtype=str, keep_default_na=False, encoding="latin-1")
    known = trial[trial["OCCODE"].isin(DEAD_OR_DEPENDENT)]
    table = known[COLUMNS].assign(dependent=known["OCCODE"].map(DEAD_OR_DEPENDENT))
    table = table[table.groupby("HOSPNUM")["dependent"].transform("size") >= LEAST_PATIENTS]
    test = table.groupby("HOSPNUM").cumcount() % 4 == 3
    out.mkdir(parents=True, exist_ok=True)
    table[~test].to_csv(out / "stroke.csv", index=False)
    table[test].to_csv(out / "new_patients.csv", index=False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="the trial's CSV file, gzipped or not, or the folder that holds it")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "data", help="where to write the tables")
    arguments = parser.parse_args()
    try:
        prepare(arguments.source, arguments.out)
    except (OSError, ValueError) as error:
        parser.error(f"{error}\nThe README beside this script says where to get the data.")
    print(f"Wrote stroke.csv and new_patients.csv to {arguments.out}")
