"""Run folders and model files, for the commands that read them."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from random import Random
from typing import get_args
from unittest import mock

import torch
from safetensors.torch import save_file

from fedcore import Job, simulate
from fedcore.cli.predict import print_predictions
from fedcore.disk.homes import JOB, SUMMARY
from fedcore.merge import run as merging
from fedcore.merge.recipe import Method, make_recipe
from fedcore.report import write_comparison, write_report
from fedcore.storage import start as starting
from fedcore.storage.runs import CHECKPOINT, EXHIBITS, METRICS, MODEL
from tests.support.fuzzing import data
from tests.support.fuzzing.formats import spoil_file
from tests.support.fuzzing.trials import Trial

_PLAIN = {"strategy": {"name": "scaffold"}, "evaluation": {"keep": "best"}}
_PRIVATE = {"privacy": {}, "strategy": {"name": "fedadam"}}


def resume(samples: Path) -> Trial:
    jobs = {"plain": _job(samples, **_PLAIN), "compressed": _job(samples, compression={"bits": 8})}
    for name, job in jobs.items():
        _run(job, samples / name)

    def trial(random: Random, folder: Path) -> None:
        name = random.choice(list(jobs))
        _spoilt_copy(random, samples / name, folder, (CHECKPOINT, CHECKPOINT, CHECKPOINT, METRICS))
        _run(jobs[name].model_copy(update={"rounds": random.choice((2, 3, 3))}), folder, resume=True)

    return trial


def report(samples: Path) -> Trial:
    _run(_job(samples, timed=True, **_PLAIN), samples / "plain", baselines=True)
    _run(_job(samples, **_PRIVATE), samples / "private")

    def trial(random: Random, folder: Path) -> None:
        sample = samples / random.choice(("plain", "private"))
        _spoilt_copy(random, sample, folder, (SUMMARY, SUMMARY, JOB, METRICS, EXHIBITS))
        with _charts(random.random() < 0.03):
            write_report(folder) if random.random() < 0.7 else write_comparison([folder, sample], folder / "both.html")

    return trial


def predict(samples: Path) -> Trial:
    _run(_job(samples), samples / "run")

    def trial(random: Random, folder: Path) -> None:
        _spoilt_copy(random, samples / "run", folder, (JOB, MODEL, MODEL, SUMMARY))
        print_predictions(folder, samples / "table.csv")

    return trial


def start(samples: Path) -> Trial:
    _run(job := _job(samples), samples / "run")

    def trial(random: Random, folder: Path) -> None:
        _spoilt_copy(random, samples / "run", folder, (JOB, MODEL, MODEL, MODEL))
        starting.read(job.model_copy(update={"start": folder}))

    return trial


def merge(samples: Path) -> Trial:
    weights = {"a.weight": torch.arange(12.0).view(3, 4), "a.bias": torch.ones(3, dtype=torch.bfloat16)}
    others = {"norm.num_batches_tracked": torch.tensor(3), "mask": torch.ones(2, dtype=torch.bool)}
    (sample := samples / "model").mkdir()
    save_file(weights, sample / "1.safetensors", {"format": "pt"})
    save_file(others, sample / "2.safetensors")
    homes = dict.fromkeys(weights, "1.safetensors") | dict.fromkeys(others, "2.safetensors")
    (sample / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    (sample / "config.json").write_text(json.dumps({"model_type": "a", "id2label": {"0": "no", "1": "yes"}}))
    names = tuple(sorted(path.name for path in sample.iterdir()))

    def trial(random: Random, folder: Path) -> None:
        spoilt = _spoilt_copy(random, sample, folder / "model", names)
        # Beside itself, a spoilt model gets past the check that the models are alike.
        ours, other = (folder / "model", sample) if random.random() < 0.6 else (spoilt, sample / spoilt.name)
        models = [ours, random.choice((ours, other))]
        recipe = make_recipe(models, random.choice((ours, other)), random.choice(get_args(Method)))
        merging.merge(recipe, folder / "merged.safetensors")

    return trial


def _job(samples: Path, timed: bool = False, **options: object) -> Job:
    (table := samples / "table.csv").write_text(data.as_csv(data.rows(90)), encoding="utf-8")
    columns = data.COLUMNS | {"dose": {"min": 0, "max": 5}, "died": {"values": [0, 1]}}
    clock = {"devices": {}, "target": {"auroc": 0.5}} if timed else {}
    return Job(
        rounds=2,
        app={"name": "tabular", "label": "died", "columns": columns},
        train={"steps": 1},
        simulation={"data": table, "clients": 3, "masks": False, "batching": False} | clock,
        **options,
    )


def _run(job: Job, out: Path, **options: bool) -> None:
    with mock.patch("fedcore.report.writing.write_report"):
        simulate(job, out=out, **options)


def _spoilt_copy(random: Random, sample: Path, folder: Path, names: tuple[str, ...]) -> Path:
    shutil.copytree(sample, folder, dirs_exist_ok=True)
    spoil_file(random, path := folder / random.choice(names))
    return path


@contextmanager
def _charts(drawn: bool) -> Iterator[None]:
    """Drawing takes as long as fifty reports without it."""
    if drawn:
        yield
    else:
        with mock.patch("fedcore.report.plots.Plots.draw", return_value=""):
            yield
