import errno
import json
import math
import os
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch.testing import assert_close

from fedcore import Job, simulate
from fedcore.api import InputError
from fedcore.merge.recipe import make_recipe
from fedcore.merge.run import merge
from fedcore.storage import start
from tests.support.commands import fedcore, files_under

GOOD = {"w": [1.0, 2.0], "index": [0, 1]}
INDEX = Path("sharded/model.safetensors.index.json")


@pytest.fixture(autouse=True)
def pair(save, folder):
    save("a", GOOD, {"format": "pt", "note": "é"})
    save("b", GOOD | {"w": [3.0, 6.0]}, {"note": "other", "licence": "MIT"})


@pytest.fixture
def shards(save):
    save("sharded/1.safetensors", {"w": [5.0, 0.0]})
    save("sharded/2.safetensors", {"index": [0, 1]})
    INDEX.write_text(json.dumps({"weight_map": {"w": "1.safetensors", "index": "2.safetensors"}}, indent=1))


def test_metadata_is_kept_and_the_first_model_settles_a_conflict(merged):
    merged("a b")
    with safe_open("out", "pt") as file:
        assert file.metadata() == {"format": "pt", "note": "é", "licence": "MIT"}


def test_run_folders_merge_into_a_model_that_a_job_can_start_from(folder, merged):
    Path("rows.csv").write_text("x,y\n" + "".join(f"{row % 10},{int(row % 10 > 4)}\n" for row in range(60)))
    app = {"name": "tabular", "label": "y", "columns": {"x": {"min": 0, "max": 9}}, "test_fraction": 0}
    job = {"rounds": 1, "app": app, "simulation": {"data": "rows.csv", "partition": "iid", "clients": 3}}
    one, two = (simulate(Job(**job, train={"lr": lr}), out=folder / str(lr)).model for lr in (0.1, 0.5))
    merged("0.1 0.5")
    assert_close(start.read(Job(**job, start="out")).output.weight, (one.output.weight + two.output.weight) / 2)


def test_transformers_loads_the_merge_of_a_sharded_and_a_whole_folder():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=1)
    one, two = (transformers.GPT2LMHeadModel(config).bfloat16() for _ in range(2))
    one.save_pretrained("one", max_shard_size="1KB")
    two.save_pretrained("two")
    assert Path("one/model.safetensors.index.json").exists()
    assert fedcore("merge", "one", "two", "--out", "both/model.safetensors").status == 0
    config.save_pretrained("both")
    loaded = transformers.GPT2LMHeadModel.from_pretrained("both", dtype="auto").state_dict()
    assert_close(loaded, {name: (one.state_dict()[name] + two.state_dict()[name]) / 2 for name in loaded})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_index_is_read_however_it_was_saved(shards, merged, encoding):
    INDEX.write_text(INDEX.read_text(), encoding, newline="\r\n")
    assert merged("a sharded")["w"].tolist() == [3, 1]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("1.safetensors", "../b", 'the shard "../b" is not in this folder'),
        ('"w"', '"x"', 'disagree on where "w" is'),
        ("}", "", "not JSON with an object"),
        ("weight_map", "map", 'not JSON with a "weight_map"'),
    ],
)
def test_index_that_does_not_fit_its_shards_is_refused(shards, refusal, old, new, message):
    INDEX.write_text(INDEX.read_text().replace(old, new))
    assert message in refusal("a sharded")


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"w": [1.0, 2.0]}, 'bad has no tensor "index"'),
        (GOOD | {"w": [[1.0, 2.0]]}, '"w" has the shape [2] in a, and [1, 2] in bad'),
        (GOOD | {"w": torch.ones(2).bfloat16()}, '"w" has the type F32 in a, and BF16 in bad'),
        (GOOD | {"w": [1, math.nan]}, 'bad: "w" holds NaN'),
        (GOOD | {"w": [1, -math.inf]}, 'bad: "w" is infinite'),
        (GOOD | {"index": [1, 0]}, '"index" differs between'),
        ({}, "bad: this holds no tensors"),
    ],
)
@pytest.mark.parametrize("arguments", ["a bad", "a b --base bad --method ties"])
def test_mismatched_model_is_refused_by_the_tensors_name(save, refusal, arguments, tensors, message):
    save("bad", tensors)
    assert message in refusal(arguments)


def test_only_a_base_may_have_more_tensors(save, refusal, warnings):
    save("more", GOOD | {"mask": [1.0]})
    assert 'a has no tensor "mask", and more has' in refusal("a more")
    assert '"mask". They are left out' in warnings("a b --base more --method task_arithmetic")[0]
    assert load_file("out").keys() == GOOD.keys()


def test_what_is_not_a_whole_safetensors_file_is_named(save, refusal):
    for name in ("pickled", "empty"):
        Path(name).mkdir()
    torch.save(GOOD, "pickled/pytorch_model.bin")
    torch.save(GOOD, "old.safetensors", _use_new_zipfile_serialization=False)
    Path("cut").write_bytes(Path("b").read_bytes()[:-1])
    Path("pointer").write_text("version https://git-lfs.github.com/spec/v1\n")
    Path("blank").touch()
    save("later", GOOD, {"fedcore_format": "2"})
    save("several/x.safetensors", GOOD)
    save("several/y.safetensors", GOOD)
    for model, message in {
        "pickled": "is a pickle",
        "pickled/pytorch_model.bin": "is a pickle",
        "old.safetensors": "is a pickle",
        "cut": "cut off or damaged",
        "pointer": "git lfs pull",
        "blank": "not a safetensors file",
        "empty": "has no safetensors file",
        "absent": "no such file",
        "later": "Upgrade fedcore",
        "several": "both x.safetensors and y.safetensors",
    }.items():
        assert message in refusal(f"a {model}")


def test_out_never_replaces_an_input_or_another_kind_of_file(shards, refusal):
    os.link("b", "link")
    for out, message in {
        "a": "one of the merge's inputs",
        "link": "one of the merge's inputs",
        "sharded/2.safetensors": "one of the merge's inputs",
        "sharded/model.safetensors": "taken for the model of sharded",
        "sharded": "this is a folder",
        "a/merged": "is a file, not a folder",
    }.items():
        assert message in refusal("a sharded --base b", out)
    assert "is not a safetensors file" in refusal("a b", INDEX)


def test_overflow_is_refused_and_the_earlier_result_stays(merged, refusal):
    merged("a b")
    assert '"w" would be too large for its type, F32' in refusal("b --base a --method task_arithmetic --scale 1e39")


def test_full_disk_leaves_the_earlier_result(folder, merged, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    merged("a b")
    before = files_under(folder)
    monkeypatch.setattr(os, "fsync", fail)
    result = fedcore("merge", "a", "b", "--weights", "1,2", "--out", "out")
    assert (result.status, files_under(folder)) == (1, before)
    assert "No space left" in result.err


def test_model_that_is_replaced_during_the_merge_is_noticed(save):
    def replace_after_checking(names, title):
        if title == "Merging":
            save("newer", GOOD | {"w": [7.0, 8.0]})
            Path("newer").replace("b")
        return names

    with pytest.raises(InputError, match="b: this file changed"):
        merge(make_recipe([Path("a"), Path("b")]), Path("out"), replace_after_checking)
    assert not list(Path().glob("out*"))
