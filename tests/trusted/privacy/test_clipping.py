import math

import pytest
import torch

from fedcore.trusted.privacy.clipping import clip_rows, mean_by_unit
from tests.support.worker import flat


@pytest.mark.parametrize(
    ("row", "clipped"),
    [
        ((3, 4), (1.2, 1.6)),
        ((0.3, 0.4), (0.3, 0.4)),
        ((0, 0), (0, 0)),
        ((3e37, 4e37), (1.2, 1.6)),
        ((math.nan, 1), (0, 0)),
        ((1, -math.inf), (0, 0)),
    ],
)
def test_a_row_is_clipped_over_all_its_parts_and_leaves_other_rows_alone(row, clipped):
    parts = clip_rows([torch.tensor([row[0], 1.0]), torch.tensor([[[row[1]]], [[1.0]]])], 2.0)
    assert flat(part[0] for part in parts).tolist() == pytest.approx(clipped)
    assert flat(part[1] for part in parts).tolist() == [1, 1]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_rounding_in_a_narrow_type_does_not_lift_a_row_over_the_bound(dtype):
    rows = torch.randn(500, 300, generator=torch.Generator().manual_seed(0)).to(dtype)
    assert clip_rows([rows], 0.7)[0].norm(dim=1).max() <= 0.7 * (1 + 1e-14)


def test_each_unit_gets_the_mean_of_its_rows():
    batch, owners = [torch.tensor([[1.0], [5.0], [3.0]])], torch.tensor([0, 1, 0])
    assert mean_by_unit(lambda rows: {"x": rows}, batch, owners, at_once=2)["x"].tolist() == [[2], [5]]
