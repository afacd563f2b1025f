"""Deals scikit-learn's breast cancer data out to four made-up hospitals: python prepare.py FOLDER"""

import sys
from pathlib import Path

from sklearn.datasets import load_breast_cancer

HOSPITALS = ("leeds", "lyon", "porto", "turku")


def prepare(out: Path) -> None:
    table = load_breast_cancer(as_frame=True).frame
    table = table.filter(like="mean ").rename(columns=lambda name: name[5:]).assign(malignant=1 - table["target"])
    out.mkdir(parents=True, exist_ok=True)
    for first, name in enumerate(HOSPITALS):
        table[first :: len(HOSPITALS)].to_csv(out / f"{name}.csv", index=False)


if __name__ == "__main__":
    prepare(Path(sys.argv[1]))
