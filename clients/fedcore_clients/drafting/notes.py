"""What the person who drafts a job is told. Unlike the draft, these stay on their machine, and may quote a cell."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from fedcore_clients.drafting import entries
from fedcore_clients.drafting.entries import Entry
from fedcore_clients.drafting.profile import Profile
from fedcore_clients.drafting.ranges import Floats, sentinel
from fedcore_clients.tables import Vocabulary
from fedcore_clients.tables.spelling import count_of, listing, quote

PUBLIC = (
    "The draft's ranges and categories were read from real patients, and become public with the job. "
    "Review them before you share it."
)


def on_regression(objective: str) -> str:
    name = "cox" if objective == "survival" else "glm"
    return f"This draft trains by SGD. For estimates with intervals and p-values, draft with --algorithm {name}."


def on_patients(column: Profile) -> str:
    counts = f"{len(column.keys):,} in {count_of(column.filled, 'row')}"
    return f"{quote(column.name)} is taken to name patients: {counts}. If it does not, change app.patient."


def on_classes(label: Entry, column: Profile) -> Iterator[str]:
    listed = Vocabulary(label.options.get("values", column.spellings))
    if small := [text for text in column.spellings if listed.find(text) is None]:
        yield (
            f"Too few patients are in these classes to learn them, so their rows are left out: {listing(small)}. "
            "To keep them, group them with another class."
        )


def on_columns(used: Sequence[Entry], columns: Mapping[str, Profile], values: Mapping[str, Floats]) -> Iterator[str]:
    if doubled := [entry.name for entry in used if entries.synonyms(entry)]:
        yield f"These seem to have two spellings of one value, which count as two: {listing(doubled)}."
    numbers = [entry.name for entry in used if entry.is_number]
    if censored := [name for name in numbers if columns[name].beyond_a_limit().any()]:
        yield f"These have results with < or >, which are read as missing: {listing(censored)}."
    marks = {name: sentinel(values[name], np.arange(len(values[name])), 1) for name in numbers}
    if found := [f"{mark} in {quote(name)}" for name, mark in marks.items() if mark is not None]:
        yield f'If these mean "unknown", list them in their columns\' `missing`: {", ".join(found)}.'
