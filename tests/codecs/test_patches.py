from dataclasses import replace

import pytest
import torch

from fedcore.api.sections import Compression
from fedcore.codecs import patches
from fedcore.codecs.low_rank import LowRank


def drawn(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def test_a_sketch_is_the_projection_on_its_two_bases_and_adds_up():
    sketch = LowRank({"w": (30, 4, 5)}, rank=3)
    bases, first, second = sketch.first_bases(0), drawn(30, 4, 5), drawn(30, 4, 5, seed=1)
    sent = [sketch.project({"w": each}, bases) for each in (first, second)]
    assert sum(part.numel() for part in sent[0].values()) == 3 * (30 + 20)
    left, right = (basis.float() @ torch.linalg.pinv(basis.float()) for basis in bases.values())
    matrix = (first + second).flatten(1)
    expected = matrix - (torch.eye(30) - left) @ matrix @ (torch.eye(20) - right)
    together = sketch.expand({part: sent[0][part] + sent[1][part] for part in sent[0]}, bases)
    torch.testing.assert_close(together["w"].flatten(1), expected, atol=1e-4, rtol=0)


def test_one_round_finds_the_bases_of_a_matrix_of_that_rank():
    sketch, values = LowRank({"w": (40, 50)}, rank=2), {"w": drawn(40, 2) @ drawn(2, 50, seed=1)}
    bases = sketch.first_bases(0)
    bases = sketch.next_bases(bases, sketch.project(values, bases))
    assert (sketch.expand(sketch.project(values, bases), bases)["w"] - values["w"]).norm() < 1e-3 * values["w"].norm()


@pytest.mark.parametrize("bits", [2, 5, 16])
def test_a_patch_is_right_to_half_a_step_and_as_small_as_its_bits(bits):
    model = {"w": drawn(64, 50), "same": drawn(300), "small": drawn(3), "mask": torch.full((2,), -torch.inf)}
    change, options = drawn(64, 50, seed=1), Compression(bits=bits)
    target = model | {"w": model["w"] + change, "small": torch.ones(3)}
    patch = patches.make(model, target, {"w", "same"}, options)
    moved = patches.apply(model, patch, options)
    assert (moved["w"] - target["w"]).abs().max() <= change.abs().max() / (2**bits - 2) + 1e-6
    assert torch.equal(moved["small"], torch.ones(3)) and moved["same"] is model["same"]
    assert patch.size == 3200 * bits / 8 + 13 * 4 + 3 * 4


def test_a_patch_of_low_rank_is_close_to_the_best_that_there_is():
    change = drawn(60, 60) * 0.7 ** torch.arange(60)
    model, options = {"w": torch.zeros(60, 60)}, Compression(rank=2)
    moved = patches.apply(model, patches.make(model, {"w": change}, {"w"}, options), options)
    assert (moved["w"] - change).norm() < 1.01 * torch.linalg.svdvals(change)[4:].norm()


@pytest.mark.parametrize(
    "damage", [{"coded": ("other",)}, {"coded": ("w", "w")}, {"words": torch.zeros(3)}, {"scales": torch.zeros(9)}]
)
def test_a_patch_for_another_model_is_refused(damage):
    model, options = {"w": torch.zeros(64)}, Compression(bits=4)
    with pytest.raises(patches.BadPatch):
        patches.apply(model, replace(patches.make(model, {"w": drawn(64)}, {"w"}, options), **damage), options)
