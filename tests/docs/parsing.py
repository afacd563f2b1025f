"""Reads a command line with the real CLI, and runs nothing."""

import functools

import click
import typer

from fedcore.cli.main import app


@functools.cache
def _tree():
    return typer.main.get_command(app)


def find(words):
    """The command that the first words name, its name, and the words that are left."""
    command, depth = _tree(), 0
    while isinstance(command, click.Group) and words[depth:] and words[depth].isalpha() and words[depth].islower():
        assert words[depth] in command.commands, f"There is no command `fedcore {' '.join(words[: depth + 1])}`."
        command, depth = command.commands[words[depth]], depth + 1
    return command, " ".join(words[:depth]), words[depth:]


def unknown_flags(words):
    command, _, rest = find(words)
    flags = {flag for parameter in command.get_params(click.Context(command)) for flag in parameter.opts}
    return {word.partition("=")[0] for word in rest if word.startswith("--")} - flags


def parse(words):
    """The command's name, and its values by parameter. Raises what the CLI would for a line that it cannot read."""
    command, name, rest = find(words)
    for parameter in command.params:
        parameter.callback = None  # It would open the job file, which need not be there yet.
    values = command.make_context(name, list(rest)).params
    return name, values


def inputs(words):
    """Each value that the line gives, with what the command's help calls it: JOB, RUN, TABLE and so on."""
    values = parse(words)[1]
    for parameter in find(words)[0].params:
        if parameter.name != "out" and parameter.metavar and (given := values[parameter.name]):
            for value in given if isinstance(given, tuple | list) else [given]:
                yield parameter.metavar.strip("[.]"), value
