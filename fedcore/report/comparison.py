"""Several runs side by side."""

from collections.abc import Callable, Sequence
from functools import partial
from string import ascii_uppercase

from fedcore.report import guarantees, results
from fedcore.report import notation as write
from fedcore.report.charts import Chart, Line
from fedcore.report.formats import Curve
from fedcore.report.overview import STATUSES, Caution, task
from fedcore.report.records import RunRecord
from fedcore.report.tables import TextTable, text_table
from fedcore.trusted.privacy.notation import rounded_up

Points = list[tuple[float, float]]

_CHOOSE_THE_TEST_ROWS = ("task", "seed", "app.test_fraction", "app.label", "simulation.")
_LEAVE_THE_TEST_ROWS = ("simulation.dropout", "simulation.seeded_noise", "simulation.fault")


class Comparison:
    def __init__(self, runs: Sequence[RunRecord]) -> None:
        keys = ascii_uppercase if len(runs) <= len(ascii_uppercase) else [str(n + 1) for n in range(len(runs))]
        self.runs = dict(zip(keys, runs, strict=False))
        self._labels = {key: f"{key}: {run.folder.resolve().name}" for key, run in self.runs.items()}
        self._metrics = list(
            dict.fromkeys(name for run in runs for name in (*run.summary.lost_in_noise, *run.summary.metrics))
        )

    def cautions(self) -> list[Caution]:
        kinds: list[tuple[str, Callable[[RunRecord], object], str, bool]] = [
            ("Not completed", lambda run: run.summary.status != "completed", "Only the rounds done are shown.", True),
            ("Not private", lambda run: run.summary.not_private, "The noise was seeded, so it can be removed.", True),
            ("Simulated", lambda run: run.summary.simulated, "One computer held every client's data.", False),
            ("Scored with noise", lambda run: run.summary.metrics_noise, "Noise can move a score either way.", False),
            (
                "Best round kept",
                lambda run: run.summary.kept_round,
                "The test rows chose it, which flatters it.",
                False,
            ),
            ("Cross-validated", lambda run: run.summary.folds, "The scores are over all rows, fold by fold.", False),
            ("With faulty clients", lambda run: run.summary.faulty_clients, "The simulation made them so.", False),
            ("With personal models", results.has_personal, "Each is scored on its own client's rows only.", False),
            ("A client's copy", lambda run: run.is_copy, "The figures are the server's word.", False),
        ]
        found = [
            Caution(f"{lead}: {write.listing(keys)}.", text, grave)
            for lead, applies, text, grave in kinds
            if (keys := [key for key, run in self.runs.items() if applies(run)])
        ]
        splitting = [key for key in self._differing() if key.startswith(_CHOOSE_THE_TEST_ROWS)]
        counts = {run.summary.test_rows for run in self.runs.values() if not run.summary.privacy} - {0}
        stored = [run.summary.disclosure for run in self.runs.values()]
        records = {each.record for each in stored if "record" in each.model_fields_set}  # 0.1.0 stored none.
        resplit = any(not key.startswith(_LEAVE_THE_TEST_ROWS) for key in splitting)
        if self._metrics and (len(counts) > 1 or len(records) > 1 or resplit):
            text = "Their data, clients, task or seed differ, so a gap in scores need not be a gap between models."
            found.append(Caution("These runs may be scored on different rows.", text))
        return found + [Caution(f"Run {key}:", gap, True) for key, run in self.runs.items() for gap in run.gaps]

    def roster(self) -> TextTable:
        rows = [
            [
                self._labels[key],
                run.summary.name,
                task(run),
                STATUSES[run.summary.status],
                write.number(run.summary.clients),
                write.number(run.summary.rounds),
            ]
            for key, run in self.runs.items()
        ]
        return text_table("", ["Run", "Job", "Task", "Status", "Clients", "Rounds"], rows, (0, 1, 2, 3))

    def scores(self) -> TextTable | None:
        if not self._metrics:
            return None
        rows = [[write.metric(name), *(_score(run, name) for run in self.runs.values())] for name in self._metrics]
        rows.append(["Rows scored", *(_rows_scored(run) for run in self.runs.values())])
        note = "Ranges are 95% intervals. " * any(run.summary.intervals for run in self.runs.values())
        if any(run.summary.privacy for run in self.runs.values()):
            note += "Under differential privacy scores carry noise; ± is about one standard deviation of it."
        return text_table("", ["Measure", *self._labels.values()], rows, note=note)

    def costs(self) -> TextTable:
        rows = []
        for key, run in self.runs.items():
            spent, traffic = run.summary.privacy, run.summary.traffic
            budget = ["None", ""]
            if spent and run.private:
                budget = [f"{rounded_up(spent.epsilon)}\n{spent.unit}, {spent.noise}", write.delta(spent.delta)]
            masked = "On" if run.summary.aggregation == "secure" else "Off"
            rows.append(
                [self._labels[key], masked, *budget, write.size(traffic.bytes_up), write.size(traffic.bytes_down)]
            )
        note = (
            "Each ε is for one run, with its unit and kind of noise; “None” means no differential privacy. Runs on"
            " the same data add up, and one run without it leaves that data with no guarantee."
            " Each run's own report says what is and is not covered."
        )
        return text_table(
            "", ["Run", "Secure aggregation", "ε", "δ", "To the server", "To the clients"], rows, (0, 1), note
        )

    def curves(self) -> list[Chart]:
        """The client apps' curves, those with the same title and axes together."""
        charts: dict[tuple[str, str, str], tuple[Curve, list[Line]]] = {}
        for style, (key, run) in enumerate(self.runs.items()):
            for curve in run.curves:
                lines = charts.setdefault((curve.title, curve.x_label, curve.y_label), (curve, []))[1]
                lines.append(Line(self._labels[key], list(zip(curve.x, curve.y, strict=True)), style))
        return [results.exhibit_chart(curve, lines) for curve, lines in charts.values()]

    def learning_curves(self) -> list[Chart]:
        drawn: list[tuple[str, str, Callable[[RunRecord], Points]]] = [
            (write.metric(name), results.scores_axis(*self.runs.values()), partial(results.metric_by_round, name=name))
            for name in self._metrics[: results.MOST_CURVES + 1]
        ]
        drawn += [("Training loss", "Mean loss", results.training_loss), ("Budget spent", "ε so far", _spending)]
        charts = []
        for title, y_label, points in drawn:
            lines = [Line(self._labels[key], points(run), style) for style, (key, run) in enumerate(self.runs.items())]
            if any(len(line.points) > 1 for line in lines):
                shown = [line for line in lines if line.points]
                charts.append(Chart(title, "Round", y_label, shown, by_round=True, from_zero=points is _spending))
        return charts

    def options(self) -> TextTable | None:
        jobs, rows = [run.options for run in self.runs.values()], []
        for key in self._differing():
            shown = [write.option(key, job[key]) if key in job else "not set" if job else "unknown" for job in jobs]
            # Files of one name differ only in their folders.
            rows.append([key, *(shown if len(set(shown)) > 1 else [str(job[key]) for job in jobs])])
        return text_table("", ["Option", *self._labels.values()], rows, range(len(jobs) + 1)) if rows else None

    def _differing(self) -> list[str]:
        jobs = [run.options for run in self.runs.values() if run.options]
        keys = sorted({key for job in jobs for key in job}, key=lambda key: ("." in key, key))
        return [key for key in keys if any(job.get(key) != jobs[0].get(key) for job in jobs)]


def _score(run: RunRecord, name: str) -> str:
    summary = run.summary
    if name in summary.lost_in_noise:
        return write.LOST
    noise = f" ±{write.number(summary.metrics_noise[name])}" if name in summary.metrics_noise else ""
    return f"{write.number(summary.metrics.get(name))}{noise}\n{write.interval(summary.intervals.get(name))}".strip()


def _rows_scored(run: RunRecord) -> str:
    known = run.summary.metrics and run.counts_rows
    return f"{'about ' * bool(run.summary.privacy)}{run.summary.test_rows:,}" if known else ""


def _spending(run: RunRecord) -> Points:
    return guarantees.spending(run) if run.private else []
