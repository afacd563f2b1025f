"""`fedcore flower`."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedcore.cli.arguments import command_group
from fedcore.cli.console import INTERRUPTED, say

if TYPE_CHECKING:
    from fedcore.flower.project import Config

app = command_group("Run Flower projects.")

_DEFAULT_NODES, _MOST_NODES = 2, 100_000
_PAIR = r"""([^\s=]+)=('[^']*'|"(?:[^"\\]|\\.)*"|[^\s'"]+)(?:\s+|$)"""


@app.command()
def run(
    folder: Annotated[Path, typer.Argument(metavar="APP_DIR", help="The folder with the project's pyproject.toml.")],
    nodes: Annotated[
        int | None,
        typer.Option(min=1, max=_MOST_NODES, metavar="N", help="How many nodes: the project's num-supernodes, or 2."),
    ] = None,
    run_config: Annotated[
        list[str] | None,
        typer.Option("--run-config", "-c", metavar="PAIRS", help="As in Flower: 'lr=0.1 rounds=5', or a TOML file."),
    ] = None,
    node_config: Annotated[
        list[str] | None, typer.Option(metavar="PAIRS", help="For every node, beside partition-id and num-partitions.")
    ] = None,
) -> None:
    """Run a Flower project's ServerApp and ClientApp in this process, without Ray.

    This gives none of fedcore's privacy. For that, name the project in a job, with the client app "flower".
    """
    from fedcore.flower.project import Project

    project = Project.read(folder)
    for_run = project.run_config(_parse(run_config, "--run-config"), "--run-config")
    for_nodes = _parse(node_config, "--node-config")

    from fedcore.flower.run import run as run_project

    try:
        run_project(project, nodes or min(project.nodes or _DEFAULT_NODES, _MOST_NODES), for_run, for_nodes)
    except KeyboardInterrupt:
        say("Stopped.")
        raise typer.Exit(INTERRUPTED) from None


def _parse(texts: list[str] | None, flag: str) -> "Config":
    from fedcore.api import jobfile
    from fedcore.api.errors import InputError
    from fedcore.flower.project import flatten

    config: Config = {}
    for text in map(str.strip, texts or []):
        if text.endswith(".toml") and "=" not in text:
            config |= flatten(jobfile.parse(jobfile.read_text(Path(text).expanduser()), text), text)
        elif re.fullmatch(f"(?:{_PAIR})*", text):
            config |= flatten({key: jobfile.parse_value(value) for key, value in re.findall(_PAIR, text)}, flag)
        else:
            raise InputError(f"{flag} {text!r}: these are not KEY=VALUE pairs.\nWrite it as in 'lr=0.1 name=\"a b\"'.")
    return config
