"""`fedcore sweep`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich import box
from rich.table import Table

from fedcore.cli import console
from fedcore.cli.arguments import JobArgument, SetOption

if TYPE_CHECKING:
    from fedcore.sweep.results import Results

TensorBoardOption = Annotated[
    bool, typer.Option("--tensorboard", help="Also write each round's figures for TensorBoard.")
]


def sweep(
    job: JobArgument,
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder, or that of a sweep to carry on or extend.")],
    vary: Annotated[
        list[str] | None, typer.Option(metavar="KEY=A,B", help="An option's values, as in train.lr=0.01,0.1.")
    ] = None,
    seeds: Annotated[int, typer.Option(min=1, metavar="COUNT", help="Runs of each setting.")] = 3,
    overrides: SetOption = None,
    tensorboard: TensorBoardOption = False,
) -> None:
    """Simulate a job over a grid of settings and several seeds, and compare their means and spreads."""
    from fedcore.cli.progress import show_sweep
    from fedcore.cli.report import point_to_report
    from fedcore.cli.simulate import parse_overrides
    from fedcore.sweep.grid import parse_axes, plan_trials
    from fedcore.sweep.run import TABLE, run_sweep

    trials = plan_trials(job, parse_overrides(overrides), parse_axes(vary or []), seeds)
    try:
        with show_sweep() as progress:
            results = run_sweep(trials, out, tensorboard, progress)
    except KeyboardInterrupt:
        console.say("Stopped. Run the same command to carry on.")
        raise typer.Exit(console.INTERRUPTED) from None
    _print(results)
    console.show(f"The whole table is in {out / TABLE}")
    point_to_report(out)
    if any(len(row.runs) < row.planned for row in results.rows):
        raise typer.Exit(1)


def _print(results: "Results") -> None:
    console.out.print(console.plain(f"\n{results.title}", "bold"))
    # Scores of ranking go together, and often tie where the loss tells two strategies apart.
    first = results.leading(1)
    second = [name for name in ("loss", *results.metrics) if name in results.metrics and name not in first]
    columns, rows = results.table(first if len(first) > 1 else first + second[:1])
    table = Table(box=box.SIMPLE_HEAD, collapse_padding=True)
    for place, name in enumerate(columns):
        figure = place >= len(results.keys)
        table.add_column(console.plain(name), justify="right" if figure else "left", overflow="fold", no_wrap=figure)
    for row in rows:
        table.add_row(*map(console.plain, row))
    console.out.print(table)
    for sentence in (*results.notes(), *results.privacy):
        console.show(sentence)
