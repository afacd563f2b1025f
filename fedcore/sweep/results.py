"""A sweep's scores: the mean and spread of each setting over its seeds."""

import csv
import io
import statistics
from collections.abc import Container, Sequence
from dataclasses import dataclass
from pathlib import Path

from fedcore.disk.homes import SUMMARY
from fedcore.report import notation as write
from fedcore.report.records import RunRecord, read_run
from fedcore.storage.spreadsheets import as_text
from fedcore.sweep.grid import Setting, Trial
from fedcore.trusted.privacy.notation import rounded_up


@dataclass(frozen=True)
class Spread:
    scores: Sequence[float]

    @property
    def mean(self) -> float:
        return statistics.fmean(self.scores)

    @property
    def deviation(self) -> float | None:
        """The sample standard deviation."""
        return statistics.stdev(self.scores) if len(self.scores) > 1 else None

    def __str__(self) -> str:
        return write.number(self.mean) + ("" if self.deviation is None else f" ± {write.number(self.deviation)}")


@dataclass(frozen=True)
class Row:
    setting: Setting
    runs: Sequence[RunRecord]
    """Those that completed."""
    failed: int
    planned: int

    def spread(self, metric: str) -> Spread | None:
        scores = [run.summary.metrics[metric] for run in self.runs if metric in run.summary.metrics]
        return Spread(scores) if scores else None

    @property
    def epsilon(self) -> float | None:
        """The most that one run spent, if every one was private."""
        spent = [run.summary.privacy.epsilon for run in self.runs if run.summary.privacy and run.private]
        return max(spent) if spent and len(spent) == len(self.runs) else None


@dataclass(frozen=True)
class Results:
    name: str
    rows: Sequence[Row]
    seeds: Sequence[int]
    privacy: Sequence[str]
    """Sentences on what the runs have spent together."""

    @property
    def keys(self) -> list[str]:
        return list(self.rows[0].setting.texts)

    @property
    def metrics(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.rows for run in row.runs for name in run.summary.metrics))

    def leading(self, most: int) -> list[str]:
        """The metrics to show where there is little room. Each setting's first is among them, whatever `most` is."""
        firsts = dict.fromkeys(name for row in self.rows for run in row.runs for name in list(run.summary.metrics)[:1])
        return list(firsts | dict.fromkeys(self.metrics))[: max(most, len(firsts))]

    @property
    def title(self) -> str:
        return f"{self.name}: {write.count(len(self.rows), 'setting')}, {write.count(len(self.seeds), 'seed')}"

    def table(self, metrics: Sequence[str]) -> tuple[list[str], list[list[str]]]:
        """The headings, and the rows as text."""
        private = any(row.epsilon is not None for row in self.rows)
        cells = [
            [
                *row.setting.texts.values(),
                *(str(row.spread(metric) or "") for metric in metrics),
                *[rounded_up(row.epsilon) if row.epsilon is not None else "none" * bool(row.runs)] * private,
                str(len(row.runs)) + f" of {row.planned}" * (len(row.runs) < row.planned),
            ]
            for row in self.rows
        ]
        return [*self.keys, *map(write.metric, metrics), *["ε a run"] * private, "Runs"], cells

    def notes(self) -> list[str]:
        runs = [run for row in self.rows for run in row.runs]
        if not self.metrics:
            return ["No run was scored. Check that app.test_fraction is above 0."] * bool(runs)
        found = ["Scores are means over the seeds, ± one standard deviation."] * (len(self.seeds) > 1)
        if folds := sorted({run.summary.folds for run in runs} - {0}):
            whose = "The scores" + " of runs with folds" * any(not run.summary.folds for run in runs)
            kinds = "- or ".join(map(str, folds))
            found.append(f"{whose} come from {kinds}-fold cross-validation by patient, over all rows.")
        if any(run.summary.privacy for run in runs):
            found.append("Under DP the scores carry noise.")
        if any(run.summary.kept_round for run in runs):
            found.append("Where the best round was kept, the test rows chose it, which flatters its scores.")
        if any(row.failed for row in self.rows):
            found.append("Failed runs are in no mean, which flatters their settings.")
        if len(self.rows) > 1:
            rows = "rows" if folds else "test rows"
            found.append(f"The best of several settings looks better on these {rows} than it will on new ones.")
        return found

    def as_csv(self) -> str:
        text, metrics = io.StringIO(), self.metrics
        writer = csv.writer(text, lineterminator="\n")
        figures = [f"{metric}_{figure}" for metric in metrics for figure in ("mean", "sd")]
        writer.writerow(map(as_text, [*self.keys, "runs", "failed", *figures, "epsilon_per_run"]))
        for row in self.rows:
            pairs = [(spread.mean, spread.deviation) if spread else (None, None) for spread in map(row.spread, metrics)]
            numbers = [len(row.runs), row.failed, *(number for pair in pairs for number in pair), row.epsilon]
            writer.writerow([*map(as_text, row.setting.texts.values()), *numbers])
        return text.getvalue()


def collect(out: Path, trials: Sequence[Trial], ended: Container[str], privacy: Sequence[str]) -> Results:
    """Reads only the folders in `ended`: another may look complete, and be from a job with fewer rounds."""
    groups: dict[str, list[Trial]] = {}
    for trial in trials:
        groups.setdefault(trial.setting.folder, []).append(trial)
    rows = []
    for group in groups.values():
        folders = [out / trial.folder for trial in group if trial.folder in ended]
        runs = [read_run(folder) for folder in folders if (folder / SUMMARY).is_file()]
        completed = [run for run in runs if run.summary.status == "completed"]
        rows.append(Row(group[0].setting, completed, len(folders) - len(completed), len(group)))
    return Results(trials[0].job.name, rows, sorted({trial.job.seed for trial in trials}), privacy)
