"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

JobArgument = Annotated[Path, typer.Argument(metavar="JOB", help="The job file.")]
SetOption = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a job option, as in train.lr=0.05.")
]
ResumeOption = Annotated[bool, typer.Option("--resume", help="Carry on from the run folder's checkpoint.")]
OutOption = Annotated[
    Path | None, typer.Option("--out", metavar="RUN", help="A new folder for the results and report.")
]
ServerOption = Annotated[
    Path | None, typer.Option("--server", metavar="DIR", help="Ask this server's real clients, not simulated ones.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def command_group(summary: str) -> typer.Typer:
    return typer.Typer(
        help=summary, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
    )
