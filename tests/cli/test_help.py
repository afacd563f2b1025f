import re
import tomllib
from pathlib import Path

import pytest
import typer

from fedcore.cli.main import app
from tests.support.commands import fedcore


def commands(group, *path):
    for name, command in group.commands.items():
        yield from commands(command, *path, name) if hasattr(command, "commands") else [(*path, name)]


def test_an_argument_is_described_and_an_option_is_marked_in_plain_brackets():
    assert "RUN...  One run's folder, or several to compare." in fedcore("report", "--help").out
    assert "[required]" in fedcore("simulate", "--help").out


@pytest.mark.parametrize("path", list(commands(typer.main.get_command(app))), ids=" ".join)
def test_every_command_describes_each_argument_once_and_shows_no_escapes(path):
    text = fedcore(*path, "--help").out
    sections = re.findall(r"(?is)arguments:\n(.*?)\n\n", text)
    assert "\\[" not in text
    assert len(sections) <= 1
    assert not re.search(r"(?m)^  \S+ *$", "".join(sections))


def test_the_list_of_commands_begins_with_the_first_steps_and_cuts_nothing_off():
    listed = fedcore("--help").out.partition("Commands:")[2]
    assert re.findall(r"(?m)^  (\w+)", listed)[:2] == ["demo", "new"]
    assert "..." not in listed


def test_the_version_is_that_of_the_package():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    result = fedcore("--version")
    assert (result.status, result.out) == (0, f"fedcore {project['version']}\n")
