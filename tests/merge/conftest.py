from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.commands import fedcore, files_under


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    return tmp_path


@pytest.fixture
def save():
    def save(path, tensors, metadata=None):
        Path(path).parent.mkdir(exist_ok=True)
        save_file({name: torch.as_tensor(values).clone() for name, values in tensors.items()}, path, metadata)

    return save


@pytest.fixture
def merged():
    def merged(arguments):
        result = fedcore("merge", *arguments.split(), "--out", "out")
        assert (result.status, result.out) == (0, "out\n"), result.err
        return {name: tensor.clone() for name, tensor in load_file("out").items()}

    return merged


@pytest.fixture
def warnings():
    def warnings(arguments):
        result = fedcore("merge", *arguments.split(), "--out", "out")
        assert result.status == 0, result.err
        return [line for line in result.err.splitlines() if line.startswith("Warning")]

    return warnings


@pytest.fixture
def refusal(folder):
    def refusal(arguments, out="out"):
        before = files_under(folder)
        result = fedcore("merge", *arguments.split(), "--out", out)
        assert result.status == 2, result.err
        assert files_under(folder) == before
        return result.err

    return refusal
