import re
import tomllib

import pytest

from tests.docs.manual import ROOT, read

PAGE = read("docs/architecture.md")


def test_every_file_that_the_architecture_names_exists():
    named = set(re.findall(r"`([\w/]+\.py)`", PAGE))
    assert named and {name for name in named if not any((ROOT / "fedcore").rglob(name))} == set()


def test_the_layers_are_those_that_the_linter_checks():
    contracts = tomllib.loads(read("pyproject.toml"))["tool"]["importlinter"]["contracts"]
    [layers] = [contract["layers"] for contract in contracts if contract.get("containers") == ["fedcore"]]
    rows = re.findall(r"(?m)^\| (`.*?) \|", PAGE.partition("## Layers")[2].partition("\n## ")[0])
    assert [set(re.findall(r"\w+", row)) for row in rows] == [set(layer.split(" | ")) for layer in layers]


@pytest.mark.parametrize("file", ["fedcore/server/rounds.py", "fedcore/trusted/client/machine.py"])
def test_the_two_state_machines_name_no_feature(file):
    features = r"compress|block|personal|noise|local|distributed|central|skellam|gauss|task|stats|statistics|evaluat"
    assert re.findall(features, read(file), re.IGNORECASE) == []
