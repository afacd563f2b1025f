"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

JobArgument = Annotated[Path, typer.Argument(metavar="JOB", help="The job file.")]
SetOption = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a job option, as in train.lr=0.05.")
]
ResumeOption = Annotated[bool, typer.Option("--resume", help="Carry on from the run folder's checkpoint.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def command_group(summary: str) -> typer.Typer:
    return typer.Typer(
        help=summary, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
    )
