import math

import pytest
import torch
from torch.testing import assert_close

from fedcore.merge import tensorfiles

METHODS = ["average", "task_arithmetic", "ties", "dare", "dare_ties"]


@pytest.fixture
def by_hand(save):
    """Three task vectors over two tensors, added to a base of tens."""
    for name, change in {"base": [0, 0, 0, 0], "a": [4, -3, 1, 2], "b": [-1, 5, 6, 2], "c": [2, 1, -7, 0.5]}.items():
        values = 10.0 + torch.tensor(change)
        save(name, {"u": values[:2], "v": values[2:]})


@pytest.fixture
def changes(save, monkeypatch):
    """Three random task vectors, in a tensor of several pieces."""
    monkeypatch.setattr(tensorfiles, "PIECE", 700)
    changes = list(torch.randn(3, 40, 50))
    for name, change in zip(["base", "a", "b", "c"], [torch.zeros(40, 50), *changes], strict=True):
        save(name, {"w": change})
    return changes


@pytest.mark.parametrize(
    ("arguments", "change"),
    [
        ("a b", [1.5, 1, 3.5, 2]),
        ("a b --weights 3,1 --base base", [2.75, -1, 2.25, 2]),
        ("a b c --base base --method task_arithmetic --scale 0.5", [2.5, 1.5, 0, 2.25]),
        ("a --base base --method task_arithmetic --weights -1", [-4, 3, -1, -2]),
        # Trimmed over both tensors to [4, -3, 0, 0], [0, 5, 6, 0] and [2, 0, -7, 0], which elect +, +, - and nothing.
        ("a b c --base base --method ties --density 0.5", [3, 5, -7, 0]),
        ("a b c --base base --method ties --density 0.5 --weights 2,1,1 --scale 2", [10, -12, -14, 0]),
        ("a b c --base base --method ties --density 1", [3, 3, 0, 1.5]),
    ],
)
def test_result_is_that_of_the_papers_formula(by_hand, merged, arguments, change):
    result = merged(arguments)
    assert (torch.cat([result["u"], result["v"]]) - 10).tolist() == change


def test_one_tensor_merges_as_in_peft(changes, merged):
    peft = pytest.importorskip("peft.utils.merge_utils")
    result = merged("a b c --base base --method task_arithmetic --weights 1,-0.5,2")
    assert_close(result["w"], peft.task_arithmetic(changes, torch.tensor([1, -0.5, 2])))
    for density in (0.01, 0.2, 0.9):
        result = merged(f"a b c --base base --method ties --density {density} --scale 0.7")
        assert_close(result["w"], peft.ties(changes, torch.full([3], 0.7), density))

    # With the other weights at 0, a merge shows what DARE left of one model.
    dare = "a b c --base base --density 0.3 --method dare"
    left = torch.stack([merged(f"{dare} --weights {weights}")["w"] for weights in ("1,0,0", "0,1,0", "0,0,1")])
    assert_close(merged(dare)["w"], left.sum(0))
    assert_close(merged(dare + "_ties")["w"], peft.disjoint_merge(left, peft.calculate_majority_sign_mask(left)))


def test_ties_keeps_exactly_the_largest_changes_of_the_tensors_that_changed(save, merged):
    # So close together that only their last bits tell them apart.
    change = 1 + torch.randperm(1000) / 2**20
    save("base", {"u": torch.zeros(300), "v": torch.zeros(700), "frozen": torch.ones(5000)})
    save("a", {"u": change[:300], "v": -change[300:], "frozen": torch.ones(5000)})
    result = merged("a --base base --method ties --density 0.123")
    assert torch.equal(torch.cat([result["u"], -result["v"]]), change * (change >= change.topk(123).values[-1]))


def test_dare_drops_independently_and_rescales_what_is_left(save, merged, monkeypatch):
    monkeypatch.setattr(tensorfiles, "PIECE", 5000)
    for name, value in {"base": 0.0, "a": 1.0, "b": 10.0}.items():
        save(name, {"w": torch.full([2, 5000], value)})
    result = merged("a b --base base --method dare --density 0.25")["w"]
    values, counts = result.unique(return_counts=True)
    assert values.tolist() == [0, 4, 40, 44]
    assert_close(counts / 10_000, torch.tensor([9, 3, 3, 1]) / 16, atol=0.02, rtol=0)
    assert not torch.equal(result[0], result[1])


def test_dare_follows_its_seed(changes, merged):
    first, again, other = (merged(f"a b --base base --method dare --seed {seed}")["w"] for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def test_tied_tensors_stay_tied_under_dare(save, merged):
    for name in ("base", "a", "b"):
        save(name, dict.fromkeys(["embedding", "head"], torch.randn(20, 5)))
    result = merged("a b --base base --method dare")
    assert torch.equal(result["embedding"], result["head"])


@pytest.mark.parametrize("method", METHODS)
def test_types_masks_and_counters_are_kept(save, merged, method):
    same = {
        "mask": torch.tensor([0, -math.inf, math.inf, torch.finfo().min, 0.1]),
        "half_mask": torch.full([9], torch.finfo(torch.half).min, dtype=torch.half),
        "causal": torch.tensor([True, False, True]),
        "positions": torch.tensor([0, 2**60 + 1]),
        "quantised": torch.randn(3).to(torch.float8_e4m3fn),
        "frozen": torch.randn(50, dtype=torch.double),
        "empty": torch.zeros(0, 3),
    }
    floats = {str(dtype): dtype for dtype in (torch.bfloat16, torch.half, torch.float, torch.double)}
    for name, steps in {"base": 1, "a": 9, "b": 4, "c": 2}.items():
        trained = {key: torch.randn(3, 1, dtype=dtype) for key, dtype in floats.items()}
        save(name, same | trained | {"steps": steps, "temperature": float(steps)})
    result = merged(f"a b c --base base --method {method}")
    for name, tensor in same.items():
        assert (result[name].dtype, result[name].tolist()) == (tensor.dtype, tensor.tolist())
    assert {key: result[key].dtype for key in floats} == floats
    assert_close(result["steps"], torch.tensor(9))
    assert result["temperature"].shape == ()


def test_bfloat16_is_rounded_only_once(save, merged):
    for name, value in {"base": 0, "a": 256, "b": 1}.items():
        save(name, {"w": torch.tensor([value], dtype=torch.bfloat16)})
    assert merged("a b b --base base --method task_arithmetic")["w"].item() == 258


@pytest.mark.parametrize(("weights", "variance"), [("1,3", 0.4375), ("1,-1", 0.25), ("-1,-1", 1)])
def test_batch_norm_variance_is_a_mean_where_adding_changes_would_make_it_negative(save, merged, weights, variance):
    for name, value in {"base": 1.0, "a": 0.25, "b": 0.5}.items():
        save(name, {"norm.running_var": [value]})
    assert merged(f"a b --base base --method task_arithmetic --weights {weights}")["norm.running_var"] == variance


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a", "at least two models"),
        ("a b --method ties", "Give --base"),
        ("a b --density 0.5", "--density does nothing under --method average"),
        ("a b --base base --method ties --seed 1", "--seed does nothing"),
        ("a b --base base --method dare --density 20", "For 20%, give 0.2"),
        ("a b --base base --method dare --density 0", "above 0"),
        ("a b --base base --method dare --scale nan", "not a finite number"),
        ("a b --weights 0,7,0,3", "weights is 4, and of models 2"),
        ("a b --weights 1;2", '"1;2" is not a list of numbers'),
        ("a b --weights 0,0", "not all 0"),
        ("a b --weights 1,inf", "finite"),
        ("a b --weights 2,-1", "no negative weight"),
    ],
)
def test_settings_that_make_no_sense_are_refused(by_hand, refusal, arguments, message):
    assert message in refusal(arguments)
