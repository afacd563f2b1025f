import pytest
import torch

from fedcore.api import Histogram, Totals


@pytest.fixture
def add_up():
    """Exact totals over one batch. With `noise`, each entry gets that much, drawn from `seed`."""

    def add_up(sums, first, targets, noise=0.0, seed=0):
        generator = torch.Generator().manual_seed(seed)
        totals = {}
        for name, spec in sums.items():
            rows = spec.of(first, targets).reshape(len(targets), -1)
            total = rows.ravel().bincount(minlength=spec.size) if isinstance(spec, Histogram) else rows.double().sum(0)
            totals[name] = total.double() + noise * torch.randn(spec.size, generator=generator)
        return Totals(sums=totals, rows=len(targets), noise=dict.fromkeys(sums, noise))

    return add_up


@pytest.fixture
def save(tmp_path):
    def save(table, name="ward.csv"):
        (tmp_path / name).write_text(table if isinstance(table, str) else table.to_csv(index=False), encoding="utf-8")
        return tmp_path / name

    return save
