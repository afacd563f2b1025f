"""Computes a client's part of a survey: its sums over examples, exact or clipped and noisy."""

from collections.abc import Callable

import torch
from torch import Tensor

from fedcore.aggregation.survey import ROWS, Survey, sensitivity
from fedcore.api.app import ClientApp
from fedcore.api.errors import PluginError, blame
from fedcore.api.tensors import Tensors
from fedcore.api.totals import Histogram, Total
from fedcore.privacy.clipping import clip_rows, mean_by_unit
from fedcore.privacy.noise import Noise
from fedcore.training.examples import Examples
from fedcore.training.isolation import Isolation

_BATCH = 512

Forward = Callable[[Tensor], Tensor]


@torch.no_grad()
def exact(app: ClientApp, hook: str, survey: Survey, examples: Examples, forward: Forward) -> Tensors:
    sums = _zeros(survey)
    examples, owners = _in_order_of_unit(examples)
    seen, done = {name: torch.arange(0) for name in survey.sums}, 0
    for inputs, targets in examples.batches(_BATCH):
        for name, rows in example_rows(app, hook, survey, forward, inputs, targets).items():
            spec = survey.sums[name]
            if isinstance(spec, Histogram) and spec.distinct and owners is not None:
                rows, seen[name] = _new_bins(rows, owners[done : done + len(rows)], spec.size, seen[name])
            sums[name] += rows.ravel().bincount(minlength=spec.size) if isinstance(spec, Histogram) else rows.sum(0)
        done += len(targets)
    return sums | {ROWS: torch.tensor([float(len(examples))], dtype=torch.float64)}


@torch.no_grad()
def bounded(
    app: ClientApp, hook: str, survey: Survey, examples: Examples, forward: Forward, isolation: Isolation
) -> Tensors:
    """Each unit adds the mean of its clipped rows, and 1 to the count. There is no noise yet."""

    def clipped_rows(inputs: Tensor, targets: Tensor) -> Tensors:
        parts = {}
        for name, rows in example_rows(app, hook, survey, forward, inputs, targets).items():
            spec = survey.sums[name]
            if isinstance(spec, Histogram):
                rows = torch.zeros(len(rows), spec.size).scatter_add_(1, rows, torch.ones(rows.shape))
            [parts[name]] = clip_rows([rows], sensitivity(spec))
        return parts

    def clipped(inputs: Tensor, targets: Tensor, owners: Tensor | None) -> list[Tensor]:
        rows_of = isolation.by_row(clipped_rows, _BATCH)
        if owners is None:
            return list(rows_of(inputs, targets).values())
        return list(mean_by_unit(rows_of, (inputs, targets), owners, _BATCH).values())

    sums = _zeros(survey)
    isolation.add(list(sums.values()), examples, torch.arange(examples.unit_count), _BATCH, clipped)
    return sums | {ROWS: torch.tensor([float(examples.unit_count)], dtype=torch.float64)}


def with_local_noise(survey: Survey, sums: Tensors, noise: Noise, count: float | None) -> Tensors:
    """`count` is the noisy number of units, if it has been drawn already."""
    assert survey.sigmas is not None
    drawn = {} if count is None else {ROWS: torch.tensor([count], dtype=torch.float64)}
    return {name: noise.add(total, survey.sigmas[name]) for name, total in sums.items() if name not in drawn} | drawn


def example_rows(
    app: ClientApp, hook: str, survey: Survey, forward: Forward, inputs: Tensor, targets: Tensor
) -> Tensors:
    """For each sum, a row for each example: its numbers, or its bins."""
    with blame(app, hook):
        outputs = forward(inputs)
        return {name: _rows(app, hook, name, spec, outputs, targets) for name, spec in survey.sums.items()}


def _in_order_of_unit(examples: Examples) -> tuple[Examples, Tensor | None]:
    """The same examples with each unit's together, and each one's unit if they can have several."""
    if examples.unit_count == len(examples):
        return examples, None
    groups = examples.by_unit
    owners = torch.arange(len(groups)).repeat_interleave(torch.tensor([len(group) for group in groups]))
    return examples.select(torch.tensor([position for group in groups for position in group])), owners


def _new_bins(bins: Tensor, units: Tensor, size: int, seen: Tensor) -> tuple[Tensor, Tensor]:
    """Each bin once for each unit that is new to it; and `seen` for the next batch, where the last unit may go on."""
    pairs = torch.cat([seen, (units[:, None] * size + bins).ravel()]).unique()
    return pairs[~torch.isin(pairs, seen)] % size, pairs[pairs >= units[-1] * size]


def _zeros(survey: Survey) -> Tensors:
    return {name: torch.zeros(spec.size, dtype=torch.float64) for name, spec in survey.sums.items()}


def _rows(app: ClientApp, hook: str, name: str, spec: Total | Histogram, outputs: Tensor, targets: Tensor) -> Tensor:
    rows = spec.of(outputs, targets)
    width = spec.picks if isinstance(spec, Histogram) else spec.size
    if rows.shape != (len(targets), width) and (width, rows.shape) != (1, (len(targets),)):
        problem = (
            f'"{name}" gave the shape {tuple(rows.shape)}. Give ({len(targets)}, {width}): a row for each example.'
        )
        raise PluginError(app, hook, problem)
    rows = rows.reshape(len(targets), width)
    # An error for a bin out of range would depend on one example, and so betray it.
    return rows.long().clamp(0, spec.size - 1) if isinstance(spec, Histogram) else rows.double()
