import random

import pytest

JOB = """\
rounds = 3

[app]
name = "tabular"
label = "ill"

[app.columns]
age = { min = 0, max = 100 }
sex = { values = ["F", "M"] }

[simulation]
data = "patients.csv"
split_by = "site"
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The current folder, with a job and its table, in which the old are ill."""
    draw = random.Random(0)
    ages = [draw.randrange(20, 90) for _ in range(200)]
    rows = [f"s{row % 4},{age},{draw.choice('FM')},{int(age > 55)}\n" for row, age in enumerate(ages)]
    (tmp_path / "patients.csv").write_text("site,age,sex,ill\n" + "".join(rows))
    (tmp_path / "new.csv").write_text("sex,age\nF,85\nM,25\nF,70\n")
    (tmp_path / "job.toml").write_text(JOB)
    monkeypatch.chdir(tmp_path)
    return tmp_path
