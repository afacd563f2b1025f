"""How numbers and names are written."""

import json
import re
from collections.abc import Sequence
from typing import Any

from rich.filesize import decimal

from fedcore.trusted.sums import PERSONAL

LOST = "lost in the noise"
"""Stands in place of a score."""

_NAMED_BLOCKS = 10
_METRICS = {
    "auroc": ("AUROC", "How often a case is ranked above a non-case. 0.5 is chance, and 1 is perfect."),
    "auprc": ("AUPRC", "The area under the precision-recall curve. Chance is the share of cases."),
    "average_precision": ("Average precision", "Precision averaged over recall. Chance is the share of cases."),
    "accuracy": ("Accuracy", "The share of rows classified correctly."),
    "balanced_accuracy": ("Balanced accuracy", "The share classified correctly, averaged over the classes."),
    "sensitivity": ("Sensitivity", "The share of cases that are found."),
    "specificity": ("Specificity", "The share of non-cases that are cleared."),
    "brier": ("Brier score", "The mean squared error of the predicted risk. Lower is better."),
    "c_index": ("C-index", "How often the earlier event has the higher risk. 0.5 is chance, and 1 is perfect."),
    "rmse": ("RMSE", "The root of the mean squared error. Lower is better."),
    "mae": ("MAE", "The mean absolute error. Lower is better."),
    "r2": ("R²", "The share of the variance that is explained."),
    "deviance": ("Deviance", "The mean Poisson deviance of the expected counts. Lower is better."),
    "d2": ("D²", "The share of the deviance that is explained."),
    "loss": ("Loss", "How far the predictions are from the outcomes. Lower is better."),
}
_UNSEEN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def metric(name: str) -> str:
    plain = name.removeprefix(PERSONAL)
    return _METRICS.get(plain, (plain, ""))[0] + " (personal models)" * (plain != name)


def meaning(name: str) -> str:
    return _METRICS.get(name.removeprefix(PERSONAL), (name, ""))[1]


def number(value: float | None, places: int | None = None) -> str:
    if value is None:
        return ""
    if isinstance(value, int):
        text = f"{value:,}"
    elif value and not 0.001 <= abs(value) < 1e9:
        text = f"{value:.2g}"
    else:
        usual = 4 if 0 < abs(value) < 0.01 else 3 if abs(value) < 10 else 2 if abs(value) < 100 else 1
        text = f"{value:,.{usual if places is None else places}f}"
    return text.replace("-", "−")


def without_padding(text: str, value: float) -> str:
    """A figure that was rounded before it was written gets no zeros, which would claim digits that it lacks."""
    is_rounded = "." in text and "e" not in text and round(value, len(text.partition(".")[2]) - 1) == value
    return text.rstrip("0").rstrip(".") if is_rounded else text


def interval(bounds: tuple[float, float] | None) -> str:
    return f"{number(bounds[0])} to {number(bounds[1])}" if bounds else ""


def tick(value: float, digits: int = 6) -> str:
    """A round number on an axis."""
    return f"{value:z,.{digits}g}".replace("-", "−")


def delta(value: float) -> str:
    return f"{value:.15f}".rstrip("0").rstrip(".")


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def size(amount: float) -> str:
    return decimal(round(amount))


def duration(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:.3g} seconds"


def listing(phrases: Sequence[str]) -> str:
    return " and ".join([", ".join(phrases[:-1]), phrases[-1]]) if len(phrases) > 1 else "".join(phrases)


def untrained(blocks: Sequence[str], kept_round: int | None) -> str:
    """Names the blocks that are untrained in a run's model, and the cure."""
    more = [f"{len(blocks) - _NAMED_BLOCKS:,} more"] * (len(blocks) > _NAMED_BLOCKS)
    names = listing([*(f'"{block}"' for block in blocks[:_NAMED_BLOCKS]), *more])
    rounds = "No round up to the kept one" if kept_round else "No round"
    return (
        f"{rounds} changed the block{'s' * (len(blocks) > 1)} {names}. Raise blocks.memory or the clients' own limits, "
        "lower train.batch_size, or run at least as many rounds as there are blocks."
    )


def option(key: str, value: Any) -> str:
    """A job option's value. Folders are left out: a report travels, and they say who ran it and where."""
    is_plugin_file = key in ("algorithm.name", "app.name", "strategy.name") and ":" in str(value)
    if is_plugin_file or key in ("start", "simulation.data") or key.startswith("simulation.files."):
        return re.split(r"[/\\]", str(value))[-1]
    return value if isinstance(value, str) and value else _inline(value)


def _inline(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} = {_inline(each)}" for key, each in value.items() if each != [])
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        return str(int(value))
    return json.dumps(value, ensure_ascii=False, default=str)


def one_line(name: str) -> str:
    return visible(name).replace("\n", "\\n").replace("\t", "\\t")


def cross_validation(folds: int) -> str:
    return f"{folds}-fold cross-validation"


def visible(text: str) -> str:
    """Shows control characters, and those that would reverse the text around them."""
    return _UNSEEN.sub(lambda match: ascii(match[0])[1:-1], text)
