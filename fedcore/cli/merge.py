"""`fedcore merge`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from fedcore.api.errors import InputError
from fedcore.cli import console
from fedcore.merge.recipe import DENSITY, Method, make_recipe


def merge(
    models: Annotated[
        list[Path], typer.Argument(metavar="MODEL...", help="safetensors files, run folders or Hugging Face folders.")
    ],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The safetensors file to write.")],
    method: Annotated[Method, typer.Option(help="All but average need --base.")] = "average",
    base: Annotated[Path | None, typer.Option(metavar="MODEL", help="What the models were fine-tuned from.")] = None,
    weights: Annotated[str | None, typer.Option(metavar="A,B", help="One for each model; 1 each by default.")] = None,
    scale: Annotated[
        float | None, typer.Option(metavar="NUMBER", help="Multiplies the merged change from the base; 1 by default.")
    ] = None,
    density: Annotated[
        float | None,
        typer.Option(metavar="SHARE", help=f"How much of each change TIES and DARE keep; {DENSITY} by default."),
    ] = None,
    seed: Annotated[int | None, typer.Option(metavar="NUMBER", help="Decides what DARE drops; 0 by default.")] = None,
) -> None:
    """Merge separately trained models into one: by weighted average, task arithmetic, TIES or DARE."""
    recipe = make_recipe(models, base, method, None if weights is None else _numbers(weights), scale, density, seed)

    from fedcore.merge import run

    tensors = run.merge(recipe, out, _track).tensors.values()
    console.say(f"Merged {sum(tensor.count for tensor in tensors):,} values with --method {method}.")
    if method != "average" and scale is None and weights is None and len(models) > 1:
        console.say("A --scale below 1 is often much better. Try a few on validation data, such as 0.4, 0.6 and 0.8.")
    console.show(str(out))


def _numbers(text: str) -> list[float]:
    try:
        return [float(part) for part in text.replace("−", "-").split(",")]
    except ValueError:
        raise InputError(f'--weights: "{text}" is not a list of numbers.\nWrite them as in 3,1 or 0.7,0.3.') from None


def _track(names: list[str], title: str) -> Iterable[str]:
    from rich.progress import track

    return track(names, title, console=console.err, transient=True) if console.err.is_terminal else names
