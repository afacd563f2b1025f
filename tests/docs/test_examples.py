"""The examples reach their stated accuracy on the real hospitals' held-out patients."""

import gzip
import os
import runpy
import shutil
from pathlib import Path

import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from fedcore import Job, simulate
from tests.docs.manual import ROOT

DATA = Path(os.environ.get("FEDCORE_DATA", ROOT.parent / "shared" / "data"))
# Secure sums give the same model, and with 49 hospitals take several times as long.
QUICK = {"aggregation.method": "mean", "evaluation.every": 30}


def prepare(name, source, out):
    if not source.exists():
        pytest.skip(f"{source} is absent. Get it as examples/{name}/README.md says, and set FEDCORE_DATA.")
    runpy.run_path(str(ROOT / "examples" / name / "prepare.py"))["prepare"](source, out / "data")
    for job in (ROOT / "examples" / name).glob("*.toml"):
        shutil.copy(job, out)
    return out


@pytest.fixture(scope="module")
def stroke(tmp_path_factory):
    return prepare("stroke", DATA / "ist", tmp_path_factory.mktemp("stroke"))


def auroc(path, overrides):
    job, patients = Job.load(path, overrides), path.parent / "data" / "new_patients.csv"
    results, _ = job.app.predict(simulate(job).model, patients)
    return roc_auc_score(pd.read_csv(patients)[job.app.label], results["prediction"])


def test_every_example_job_is_valid_and_the_private_one_differs_only_in_privacy():
    jobs = {f"{path.parent.name}/{path.stem}": Job.load(path) for path in ROOT.glob("examples/*/*.toml")}
    assert jobs["stroke/private"].app == jobs["stroke/job"].app
    assert jobs["stroke/private"].privacy.epsilon == 1


def test_heart_is_as_good_as_the_pooled_reference(tmp_path):
    assert auroc(prepare("heart", DATA / "heart", tmp_path) / "job.toml", {}) >= 0.888 - 0.015


def test_stroke_has_the_reference_hospitals_and_patients(stroke):
    tables = [pd.read_csv(stroke / "data" / name) for name in ("stroke.csv", "new_patients.csv")]
    assert [table["HOSPNUM"].nunique() for table in tables] == [49, 49]
    assert sum(map(len, tables)) == 8149


def test_stroke_is_prepared_alike_from_a_plain_windows_file(stroke, tmp_path):
    if not (packed := DATA / "ist" / "ist.csv.gz").exists():
        pytest.skip(f"{packed} is absent.")
    text = gzip.decompress(packed.read_bytes()).decode().replace("\n", "\r\n")
    (plain := tmp_path / "IST_corrected.csv").write_bytes(text.encode("cp1250", errors="replace"))
    prepare("stroke", plain, tmp_path)
    assert (tmp_path / "data" / "stroke.csv").read_bytes() == (stroke / "data" / "stroke.csv").read_bytes()


@pytest.mark.parametrize("strategy", ["fedavg", "fedprox", "fedadam"])
def test_stroke_is_nearly_as_good_as_the_pooled_reference(stroke, strategy):
    assert auroc(stroke / "job.toml", QUICK | {"strategy.name": strategy}) >= 0.785


def test_stroke_with_local_dp_beats_training_alone(stroke):
    assert auroc(stroke / "private.toml", QUICK | {"simulation.seeded_noise": True}) >= 0.76
