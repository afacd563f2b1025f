"""From the values to vary, to the runs of a sweep."""

import hashlib
import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedcore.api.errors import InputError
from fedcore.api.job import Job
from fedcore.api.jobfile import parse_value

MAX_RUNS = 2000
_LONGEST_NAME = 80
_TOKENS = re.compile(r""""(?:[^"\\]|\\.)*"|(?<!\w)'[^']*'|.""", re.DOTALL)

Axes = Mapping[str, Mapping[str, Any]]
"""For each option, its values by the text that gave them."""


@dataclass(frozen=True)
class Setting:
    """One value for each varied option."""

    values: Mapping[str, Any]
    texts: Mapping[str, str]

    @property
    def label(self) -> str:
        return ", ".join(f"{key}={text}" for key, text in self.texts.items()) or "the job"

    @property
    def folder(self) -> str:
        """It follows from the values alone, so a grid may be reordered or extended and still find its runs."""
        pairs = sorted(self.values.items())
        words = ",".join(f"{key}={'none' if value is None else value}" for key, value in pairs) or "job"
        safe = re.sub(r"[^a-z0-9.,=_-]+", "", words.lower().replace(":", "="))[:_LONGEST_NAME]
        if safe == words and not safe.endswith("."):
            return safe
        return f"{safe}-{hashlib.sha256(_canonical(pairs).encode()).hexdigest()[:8]}"


@dataclass(frozen=True)
class Trial:
    setting: Setting
    job: Job

    @property
    def folder(self) -> str:
        return f"runs/{self.setting.folder}/seed-{self.job.seed}"


def parse_axes(assignments: Sequence[str]) -> Axes:
    axes: dict[str, dict[str, Any]] = {}
    for assignment in assignments:
        key, equals, listed = (part.strip() for part in assignment.partition("="))
        texts = [text.strip() for text in _split(listed)]
        if not (key and equals and all(texts)):
            raise InputError(f'--vary "{assignment}": this is not KEY=A,B.\nWrite it as in --vary train.lr=0.01,0.1.')
        if key == "seed":
            raise InputError("--vary seed: scores are averaged over seeds.\nUse --seeds COUNT, and --set seed=FIRST.")
        if key in axes:
            raise InputError(f"--vary {key}: this is given twice.\nList all its values in one --vary.")
        # TOML has no way to write that a table is absent.
        values = [None if (key, text.lower()) == ("privacy", "none") else parse_value(text) for text in texts]
        if repeated := [text for place, text in enumerate(texts) if values.index(values[place]) < place]:
            raise InputError(f"--vary {key}: {repeated[0]} repeats an earlier value.\nRemove it.")
        axes[key] = dict(zip(texts, values, strict=True))
    return axes


def plan_trials(path: Path, fixed: Mapping[str, Any], axes: Axes, seeds: int) -> list[Trial]:
    """Every setting under the first seed, then under the next, so that a sweep cut short still covers the grid."""
    if (count := seeds * math.prod(map(len, axes.values()))) > MAX_RUNS:
        raise InputError(f"This sweep has {count:,} runs, and the most is {MAX_RUNS:,}.\nUse fewer values or seeds.")
    _require_separate(fixed, axes)
    settings = [
        Setting({key: axes[key][text] for key, text in texts.items()}, texts)
        for texts in (dict(zip(axes, choice, strict=True)) for choice in itertools.product(*axes.values()))
    ]
    trials: list[Trial] = []
    for number, setting in itertools.product(range(seeds), settings):
        # A table is set before the keys inside it.
        overrides = dict(sorted({**fixed, **setting.values}.items(), key=lambda pair: pair[0].count(".")))
        with naming(setting):
            job = Job.load(path, overrides | ({"seed": trials[0].job.seed + number} if number else {}))
        if job.task != "train":
            raise InputError(f'{path}: task: a sweep compares trained models.\nSet task = "train".')
        trials.append(Trial(setting, job))
    return trials


@contextmanager
def naming(setting: Setting) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        if not setting.values:
            raise
        raise InputError(f"With {setting.label}:\n{error}") from error


def _require_separate(fixed: Mapping[str, Any], axes: Axes) -> None:
    for key in axes:
        if key in fixed:
            raise InputError(f"{key}: this is in both --set and --vary.\nRemove it from one.")
    inside = [key for key in (*fixed, *axes) if key.startswith("privacy.")]
    if inside and None in axes.get("privacy", {}).values():
        raise InputError(
            f"{inside[0]}: this cannot be set where privacy is none.\n"
            "Put it in each table, as in --vary 'privacy=none,{epsilon=1},{epsilon=4}'."
        )


def _split(text: str) -> list[str]:
    """At each comma that is outside quotes, brackets and braces."""
    parts, depth = [""], 0
    for token in _TOKENS.findall(text):
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        if token == "," and not depth:
            parts.append("")
        else:
            parts[-1] += token
    return parts


def _canonical(value: object) -> str:
    return json.dumps(value, sort_keys=True, default=str)
