"""The one encoding that all clients share. It is the model's first layer, so a saved model needs nothing else."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from fedcore.api import Histogram, Tensors, Total, Totals
from fedcore_clients.tables import Column
from fedcore_clients.tabular.moments import Estimate, Moments, missing_share, shrink
from fedcore_clients.tabular.small_cells import missing_flags, presence

NUMBER, MISSING = -1, -2
"""The `level` of a feature that is no category's value."""

LIMIT = 10.0
"""In deviations. One row further out than this could throw SGD off."""

PRIVATE_NORM = 2.0
"""The typical length of a row's features under DP. Times a typical error of a half, it meets a clip of 1."""


class Encoder(nn.Module):
    """From one input for each column (a number, a category's index, or NaN) to centred features."""

    source: Tensor
    level: Tensor
    centre: Tensor
    gain: Tensor

    def __init__(self, buffers: Tensors) -> None:
        super().__init__()
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer)
        self.register_load_state_dict_pre_hook(_require_same_columns)  # type: ignore[no-untyped-call]

    def forward(self, inputs: Tensor) -> Tensor:
        cells = inputs[..., self.source]
        absent, flags = cells.isnan(), self.level == MISSING
        raw = torch.where(self.level == NUMBER, cells, torch.where(flags, absent, cells == self.level))
        # Once centred, zero is the mean, so this imputes it.
        return ((raw - self.centre) * self.gain).masked_fill(absent & ~flags, 0.0).clamp(-LIMIT, LIMIT)


def _require_same_columns(encoder: Encoder, state: Tensors, prefix: str, *_: object) -> None:
    """These buffers follow from the job alone, and other values would index outside a row."""
    for name in ("source", "level"):
        own = encoder.get_buffer(name)
        if not torch.equal(state.get(prefix + name, own).to(own), own):
            raise RuntimeError(f"{prefix}{name} was made for other columns.")


class Encoding:
    """Features come in three blocks: numbers, each category's one-hot values, and a missing flag for each column."""

    def __init__(self, columns: Sequence[Column], clamp: bool) -> None:
        self._numbers = [index for index, column in enumerate(columns) if column.values is None]
        self._categories = [index for index, column in enumerate(columns) if column.values is not None]
        self._sizes = [len(column.values) for column in columns if column.values is not None]
        numbers = [columns[index] for index in self._numbers]
        self._moments = Moments("numbers", numbers, lambda inputs, _: inputs[:, self._numbers], clamp)
        self.width = len(self._numbers) + sum(self._sizes) + len(columns)

    def encoder(self) -> Encoder:
        """An encoder that knows only the declared ranges and values."""
        features = [(index, NUMBER) for index in self._numbers]
        for index, size in zip(self._categories, self._sizes, strict=True):
            features += [(index, level) for level in range(size)]
        features += [(index, MISSING) for index in self._numbers + self._categories]
        source, level = torch.tensor(features).T
        shares = [torch.full((size,), 1 / size, dtype=torch.float64) for size in self._sizes]
        prior = self._moments.prior()
        indicators = torch.cat([*shares, prior.missing, torch.zeros(len(shares))])
        scaling = _scaling(prior, indicators, torch.ones_like(indicators))
        return Encoder({"source": source.clone(), "level": level.clone()} | scaling)

    def statistics(self, private: bool) -> dict[str, Total | Histogram]:
        columns = len(self._numbers) + len(self._categories)
        sums: dict[str, Total | Histogram] = {**self._moments.statistics(private, len(self._numbers) / columns)}
        if self._categories:
            sizes = torch.tensor(self._sizes)
            starts = (sizes + 1).cumsum(0) - (sizes + 1)

            def bins(inputs: Tensor, targets: Tensor) -> Tensor:
                cells = inputs[:, self._categories]
                return starts + torch.where(cells.isnan(), sizes, cells).long()

            # A one-hot's scale is known beforehand, so it has less to gain from the budget than a number.
            share = 0.5 * len(sizes) / columns
            sums["categories"] = counts = Histogram(bins, size=int((sizes + 1).sum()), picks=len(sizes), share=share)
            if not private:
                sums["categories.patients"] = replace(counts, distinct=True)
                sums["categories.presence.patients"] = presence(lambda x, _: x[:, self._categories], len(sizes))
        return sums

    def prepare(self, totals: Totals) -> Tensors:
        numbers = self._moments.estimate(totals)
        shares, missing = self._shares(totals)
        indicators = torch.cat([*shares, numbers.missing, *missing])
        variances = indicators * (1 - indicators)
        if any(totals.noise.values()):
            length = math.sqrt(max(float((1 - numbers.missing).sum() + variances.sum()), 1.0))
            return _scaling(numbers, indicators, torch.ones_like(indicators), PRIVATE_NORM / length)
        # What never varied in training has taught the model nothing, so it must not move a prediction.
        used = variances > 1e-12
        if totals.min_cell > 1:
            for share, own in zip(shares, used[: sum(self._sizes)].split(self._sizes), strict=True):
                # With no feature for the commonest value, the model cannot tell a value that has none from it.
                own[share.argmax()] &= bool(share.all())
        return _scaling(numbers, indicators, used.double())

    def _shares(self, totals: Totals) -> tuple[list[Tensor], list[Tensor]]:
        """For each category, the shares of its values among the cells that have one, and the share that is missing."""
        shares: list[Tensor] = []
        missing: list[Tensor] = []
        if not self._categories:
            return shares, missing
        noise = totals.noise["categories"]
        for counts in self._counts(totals):
            missing.append(missing_share(counts[-1:], noise, totals.rows))
            present = (totals.rows * (1 - missing[-1])).clamp(min=1)
            even = 1 / (len(counts) - 1)
            share = shrink(counts[:-1] / present, noise / present, even, 0.6 * even).clamp(min=0)
            shares.append(share / share.sum().clamp(min=1e-12))
        return shares, missing

    def _counts(self, totals: Totals) -> Iterator[Tensor]:
        """Each category's rows by value, with the missing last. Those of few patients count as its commonest value."""
        widths, least = [size + 1 for size in self._sizes], totals.min_cell
        for place, counts in enumerate(totals.sums["categories"].split(widths)):
            if least <= 1:
                yield counts
                continue
            kept = counts * (totals.sums["categories.patients"].split(widths)[place] >= least)
            patients = totals.sums["categories.presence.patients"].reshape(-1, 2)[[place]]
            kept[-1:] = missing_flags(counts[-1:], patients, least)
            if kept[:-1].any():
                kept[kept[:-1].argmax()] += counts.sum() - kept.sum()
            yield kept


def _scaling(numbers: Estimate, shares: Tensor, used: Tensor, factor: float = 1.0) -> Tensors:
    """`shares` and `used` have an entry for each one-hot value and missing flag."""
    gain = torch.cat([torch.where(numbers.deviation > 0, 1 / numbers.deviation, 0.0), used]) * factor
    return {"centre": torch.cat([numbers.mean, shares]).float(), "gain": gain.float()}
