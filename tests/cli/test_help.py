import re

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
