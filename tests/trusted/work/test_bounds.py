"""The CPU's kernels raise where CUDA's assert, so they say which values must never reach one."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from fedcore.trusted.work import bounds
from fedcore.trusted.work.bounds import CheckedBounds
from tests.support.worker import ONE_FULL_STEP, Rig, app_with, examples_of, flat


class Asserting(TorchDispatchMode):
    """As on CUDA, once a kernel has failed, so does every later one."""

    is_poisoned = False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if self.is_poisoned:
            raise RuntimeError("device-side assert triggered")
        try:
            return func(*args, **(kwargs or {}))
        except (IndexError, RuntimeError):
            self.is_poisoned = True
            raise


SCORES = torch.arange(6.0).reshape(2, 3)
USES = {
    "embedding": lambda at: F.embedding(at, SCORES.T),
    "bag": lambda at: F.embedding_bag(at[None], SCORES.T),
    "cross entropy": lambda at: F.cross_entropy(SCORES, at),
    "smoothed": lambda at: F.cross_entropy(SCORES, at, label_smoothing=0.1, ignore_index=7),
    "of pixels": lambda at: F.cross_entropy(SCORES[..., None, None], at[:, None, None]),
    "margin": lambda at: F.multi_margin_loss(SCORES, at),
    "margins": lambda at: F.multilabel_margin_loss(SCORES, at[:, None].expand(2, 3)),
    "gather": lambda at: SCORES.gather(-1, at[:, None]),
    "scatter": lambda at: SCORES.clone().scatter_(1, at[:, None], 1.0),
    "scatter add": lambda at: SCORES.scatter_add(1, at[:, None], SCORES),
    "select": lambda at: SCORES.index_select(1, at),
    "add": lambda at: SCORES.index_add(1, at, SCORES[:, :2]),
    "fill": lambda at: SCORES.index_fill(1, at, 0.0),
    "subscript": lambda at: SCORES[:, at],
    "after a mask": lambda at: SCORES[None][torch.tensor([[True, True]]), at],
    "assignment": lambda at: SCORES.index_put((torch.arange(2), at), torch.ones(2)),
    "take": lambda at: SCORES.take(at),
    "probability": lambda at: F.binary_cross_entropy(at / 2, torch.ones(2)),
    "soft label": lambda at: F.binary_cross_entropy(torch.full((2,), 0.5), at / 2),
    "coin": lambda at: torch.bernoulli(at / 2),
    "coins in place": lambda at: torch.full((2,), 9.0).bernoulli_(at / 2).add(torch.full((2,), 9.0).bernoulli_()),
    "choice": lambda at: torch.multinomial(at.float(), 1),
}


@pytest.mark.parametrize("use", USES)
def test_just_the_values_that_a_kernel_rejects_are_kept_from_it(use):
    verdicts = set()
    for value in (-100, -7, -4, -3, -1, 0, 2, 3, 6, 7):
        at = torch.tensor([1, value])
        try:
            USES[use](at)
        except (IndexError, RuntimeError):
            with Asserting() as device, CheckedBounds(), pytest.raises(IndexError, match="out of range"):
                USES[use](at)
            assert not device.is_poisoned
            verdicts.add("rejected")
        else:
            with CheckedBounds():
                USES[use](at)
            verdicts.add("taken")
    assert len(verdicts) == 2


@pytest.mark.parametrize("task", ["update", "evaluation"])
@pytest.mark.parametrize("column", [0, 1], ids=["index", "label"])
def test_under_dp_a_value_out_of_range_fails_its_own_example_and_not_the_device(monkeypatch, task, column):
    app = app_with(
        lambda: nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 3)),
        loss=lambda self, outputs, targets: F.cross_entropy(outputs, targets, reduction="none"),
    )
    values = torch.stack([torch.arange(12) % 5, torch.arange(12) % 3])
    values[column, 7] = 9
    rig, rows = Rig(app, privacy={}, train=ONE_FULL_STEP), examples_of(*values)
    expected = rig.before_noise(rows, task)
    monkeypatch.setattr(bounds, "ASSERTING", {"cpu"})
    with Asserting() as device:
        found = rig.before_noise(rows, task)
    assert not device.is_poisoned and "a label, index or probability" in str(rig.complaints[1])
    torch.testing.assert_close(flat(found), flat(expected))
