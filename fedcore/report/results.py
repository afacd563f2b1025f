"""A run's scores, baselines and curves."""

from fedcore.report import notation as write
from fedcore.report.charts import Chart, Line
from fedcore.report.grids import Grid, grid
from fedcore.report.overview import rows_scored
from fedcore.report.records import Curve, RunRecord, Scores

MOST_CURVES = 3
"""How many metrics get a learning curve, besides the loss."""


def scores(run: RunRecord) -> Grid | None:
    summary = run.summary
    if not summary.metrics:
        return None
    rows = [
        [
            f"{write.metric(name)}\n{write.meaning(name)}".strip(),
            write.number(score),
            write.interval(summary.intervals.get(name)),
            f"±{write.number(summary.metrics_noise[name])}" if name in summary.metrics_noise else "",
        ]
        for name, score in summary.metrics.items()
    ]
    if summary.task == "train":
        notes = ["Test rows are held out of training, but come from the same clients: this is internal validation."]
    else:
        notes = ["Every row was scored. If the model was trained on any of them, the scores flatter it."]
    if summary.privacy:
        notes.append("Scores and counts carry privacy noise; ± is about one standard deviation of it.")
    if summary.intervals:
        notes.append(f"Intervals allow for the sampling of these rows{' and for the noise' * bool(summary.privacy)}.")
    columns = ["Measure", "Score", "95% interval", "Noise"]
    return grid(f"Scores on {rows_scored(run)}", columns, rows, note=" ".join(notes))


def baselines(run: RunRecord) -> list[Grid]:
    if (given := run.summary.baselines) is None:
        return []
    models = {
        "This run's model" + (", scored without noise" if run.summary.privacy else ""): given.federated,
        "Federated, without differential privacy": given.federated_without_dp,
        "All data pooled": given.pooled,
        "Each client alone (mean)": given.alone,
    }
    grids = [_by_model("Against pooling and training alone", "Model", models)]
    return grids + [_by_model("Each client's own model", "Trained only at", given.alone_by_client)] * bool(given.alone)


def _by_model(title: str, heading: str, models: dict[str, Scores]) -> Grid:
    names = list(dict.fromkeys(name for each in models.values() for name in each))
    rows = [[label, *(write.number(each.get(name)) for name in names)] for label, each in models.items() if each]
    return grid(title, [heading, *map(write.metric, names)], rows)


def exhibit_chart(curve: Curve, lines: list[Line] | None = None) -> Chart:
    """The app's curve, or other lines on its axes."""
    own = [Line("", list(zip(curve.x, curve.y, strict=True)))]
    return Chart(curve.title, curve.x_label, curve.y_label, lines or own, "" if lines else curve.note, curve.diagonal)


def metric_by_round(run: RunRecord, name: str) -> list[tuple[float, float]]:
    return [(line.round, line.metrics[name]) for line in run.history if name in line.metrics]


def training_loss(run: RunRecord) -> list[tuple[float, float]]:
    return [(line.round, line.train_loss) for line in run.history if line.train_loss is not None]


def learning_curves(run: RunRecord) -> list[Chart]:
    losses = [Line("Training rows", training_loss(run)), Line("Test rows", metric_by_round(run, "loss"), 1)]
    drawn = [("Loss", "Mean loss", [line for line in losses if line.points])]
    names = [name for name in dict.fromkeys(name for line in run.history for name in line.metrics) if name != "loss"]
    for name in names[:MOST_CURVES]:
        drawn.append((write.metric(name), "On the test rows", [Line("", metric_by_round(run, name))]))
    return [
        Chart(title, "Round", y_label, lines, by_round=True)
        for title, y_label, lines in drawn
        if any(len(line.points) > 1 for line in lines)
    ]


def learning_note(run: RunRecord) -> str:
    notes = ["Each point carries privacy noise."] if run.summary.privacy else []
    if len({line.test_clients for line in run.history if line.metrics}) > 1:
        notes.append("Not every client was scored in every round, so a jump may come from the rows and not the model.")
    return " ".join(notes)
