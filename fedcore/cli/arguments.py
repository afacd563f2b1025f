"""Arguments that several commands share, and the form of every command's help."""

import os
from pathlib import Path
from typing import Annotated, Any, get_type_hints

import typer
from typer.core import TyperCommand


def require_toml(path: Path | None) -> Path | None:
    """Finds a slip in a job file before the command spends seconds on loading torch."""
    from fedcore.api import jobfile

    # A pipe can be read only once.
    if path and not (os.access(path, os.R_OK) and (path.is_fifo() or path.is_char_device())):
        jobfile.parse(jobfile.read_text(path), str(path))
    return path


JobArgument = Annotated[Path, typer.Argument(metavar="JOB", help="The job file.", callback=require_toml)]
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


class _Command(TyperCommand):
    """Mends the help of typer 0.20, the newest that flwr allows.

    Click 8.5 wipes the help that typer gives an argument, and typer escapes brackets for rich even when it is not used.
    """

    def get_short_help_str(self, limit: int = 45) -> str:
        """The whole first sentence, which the list of commands wraps. Click would cut it off."""
        return super().get_short_help_str(max(limit, 200))

    def format_options(self, ctx: Any, formatter: Any) -> None:
        hints, arguments, options = get_type_hints(self.callback, include_extras=True), [], []
        for param in self.get_params(ctx):
            if (row := param.get_help_record(ctx)) and param.param_type_name == "argument":
                arguments.append((row[0], hints[str(param.name)].__metadata__[0].help or ""))
            elif row:
                options.append((row[0], row[1].replace("\\[", "[")))
        for title, rows in (("Arguments", arguments), ("Options", options)):
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)


class _Group(typer.Typer):
    def command(self, name: str | None = None, **options: Any) -> Any:
        return super().command(name, cls=_Command, **options)


def command_group(summary: str) -> typer.Typer:
    return _Group(
        help=summary, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
    )
