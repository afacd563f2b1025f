"""Refuses tables that cannot answer a job's question, and says why. It never runs on a deployed client."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from torch import Tensor

from fedcore.api import InputError
from fedcore_clients.drafting.profile import Kind, kind_of, profile
from fedcore_clients.expressions.vetting import vet_filter, vet_texts
from fedcore_clients.tables import Column, ColumnReader, quote, spell
from fedcore_clients.tables.findings import shown
from fedcore_clients.tables.spelling import count_of, is_usual_mark, listing
from fedcore_clients.tabular.loading import TIME_CURE, Loader

_FEWEST_LOST, _LOST_SHARE = 5, 0.9
_FIRST_SERIAL_DATE = 20_000
"""A spreadsheet's number for a day in 1954. Few studies last so many days."""


def vet(loader: Loader, examples: Sequence[Sequence[Tensor]], paths: Sequence[Path], whole: bool) -> None:
    """`examples` are the inputs and targets of `paths`, which are read again only to find a cause."""
    place, has_rows = _place(paths), any(len(inputs) for inputs, _ in examples)
    vet_protocol(loader, paths, whole, has_rows)
    if loader.time:
        _vet_times(loader, loader.time, paths, place)
    if not has_rows:
        return
    filled = np.any([(~inputs.isnan()).any(dim=0).numpy() for inputs, _ in examples], axis=0)
    empty = [name for name, has_value in zip(loader.features, filled, strict=True) if not has_value]
    if empty and (whole or not filled.any()):
        raise InputError(_why_empty(loader, empty, paths, place))
    labels = {label for _, targets in examples for label in _labels(targets).unique().tolist()[:2]}
    # In a survival study every patient may have had the event.
    if whole and loader.objective.outcomes() and (labels == {0} if loader.time else len(labels) == 1):
        raise InputError(
            f"{place}: every usable row has the same {quote(loader.objective.label)}, so there is nothing to learn.\n"
            "Check the label's entry in app.columns against the table, or use rows with other outcomes too."
        )


def vet_protocol(loader: Loader, paths: Sequence[Path], whole: bool, has_rows: bool) -> None:
    protocol = loader.protocol

    def readers() -> Iterator[ColumnReader]:
        for path in paths:
            reader = loader.read(path, protocol.sources(protocol.derived, filtered=True))
            reader.table.findings.raise_problems()
            yield reader

    if protocol.mentions:
        vet_texts(protocol, readers(), _place(paths), whole)
    if protocol.criteria and not has_rows:
        vet_filter(protocol, readers(), _place(paths))


def _place(paths: Sequence[Path]) -> str:
    return shown(paths[0]) if len(paths) == 1 else f"All {len(paths):,} tables"


def _labels(targets: Tensor) -> Tensor:
    return targets if targets.dim() == 1 else targets[:, 0]


def _vet_times(loader: Loader, time: str, paths: Sequence[Path], place: str) -> None:
    label, outcomes = loader.objective.label, loader.objective.outcomes()
    rows, lost = Counter[float](), Counter[float]()
    for path in paths:
        reader = loader.included(path, list(outcomes))
        times = profile(time, reader.table.columns[time], (), None)
        if kind_of(times) is Kind.DATE and (not times.is_numeric or np.nanmedian(times.numbers) > _FIRST_SERIAL_DATE):
            raise InputError(
                f"{reader.table.findings.place(None, time)}: it holds dates.\n{TIME_CURE} "
                "Derive one with days(start, end) under [app.derive], and name it in app.time."
            )
        classes = loader.values(reader, label, outcomes[label])
        known, untimed = ~np.isnan(classes), np.isnan(loader.values(reader, time, outcomes[time]))
        rows.update(classes[known].tolist())
        lost.update(classes[known & untimed].tolist())
    values = loader.objective.described()[label].values or ()
    for index, count in sorted(lost.items()):
        if count >= max(_FEWEST_LOST, _LOST_SHARE * rows[index]):
            raise InputError(
                f"{place}: {count:,} of the {count_of(rows[index], 'row')} whose {quote(label)} is "
                f"{quote(spell(values[int(index)]))} have no {quote(time)}, so that outcome would be lost.\n"
                "Give every patient a time: to the event, or else to their last contact. If the table keeps those in "
                "two columns, join them into one."
            )


def _why_empty(loader: Loader, empty: Sequence[str], paths: Sequence[Path], place: str) -> str:
    readers = [loader.included(path, empty) for path in paths]
    causes: dict[str, list[str]] = {}
    for name in empty:
        causes.setdefault(_cause(loader, readers, name, loader.features[name]), []).append(name)
    return "\n".join(
        f"{place}: no usable row has a value in {listing(names)}{cause}" for cause, names in causes.items()
    )


def _cause(loader: Loader, readers: Sequence[ColumnReader], name: str, column: Column) -> str:
    if any((~np.isnan(loader.values(reader, name, column))).any() for reader in readers):
        return (
            f", since the rows that have one lack {' or '.join(map(quote, loader.objective.outcomes()))}.\n"
            "If a patient has a row for each form or visit, join those into one row. Otherwise remove it from "
            "app.columns."
        )
    texts = (text for reader in readers for _, text in reader.table.columns[name].used())
    if text := next((text for text in texts if not is_usual_mark(text)), None):
        return (
            f", since what it holds, such as {quote(text)}, is read as missing.\n"
            "Make its entry in app.columns fit the table, or remove it."
        )
    return ", which is empty.\nFill it in, or remove it from app.columns."
