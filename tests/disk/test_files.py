import errno
import os
from dataclasses import dataclass

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from fedcore.api import InputError, RunError
from fedcore.disk import checkpoint
from fedcore.disk.files import replace_file
from fedcore.storage import models


@dataclass
class Saved:
    round: int
    weights: torch.Tensor


@pytest.fixture
def path(tmp_path):
    checkpoint.write(tmp_path / "checkpoint", Saved(3, torch.tensor([[1.0, 2.0], [3.0, 4.0]]).T))
    return tmp_path / "checkpoint"


def test_a_checkpoint_reads_back(path):
    saved = checkpoint.read(path, Saved, "")
    assert (saved.round, saved.weights.tolist()) == (3, [[1, 3], [2, 4]])


def test_a_checkpoint_cut_or_changed_at_any_byte_is_refused(path):
    whole = path.read_bytes()
    for at in range(len(whole)):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(InputError):
                checkpoint.read(path, Saved, "")


def test_a_checkpoint_from_a_later_release_asks_for_an_upgrade(path):
    path.write_bytes(path.read_bytes().replace(b"checkpoint\n\x02", b"checkpoint\n\x03"))
    with pytest.raises(InputError, match="Upgrade"):
        checkpoint.read(path, Saved, "")


def test_a_full_disk_leaves_the_old_file_and_no_other(path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(RunError, match="No space left"):
        replace_file(path, b"new")
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], before)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.unlink(), "no model here"),
        (lambda path: path.write_bytes(path.read_bytes()[:-3]), "cut off"),
        (lambda path: models.write(path, nn.Linear(3, 1)), "does not fit"),
        (lambda path: save_file({}, path, {"fedcore_format": "2"}), "Upgrade"),
    ],
)
def test_a_model_that_cannot_be_loaded_says_why(tmp_path, spoil, message):
    models.write(tmp_path / "model", nn.Linear(2, 1))
    spoil(tmp_path / "model")
    with pytest.raises(InputError, match=message):
        models.read_into(tmp_path / "model", nn.Linear(2, 1))
