"""`fedcore list`."""

import inspect
import json
from collections.abc import Iterator
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python
from rich.padding import Padding
from rich.table import Table

from fedcore.api import plugins
from fedcore.api.algorithm import Algorithm
from fedcore.api.app import ClientApp
from fedcore.api.options import Options
from fedcore.api.strategy import Strategy
from fedcore.cli.console import out, plain

_KINDS = {
    "Algorithms, for [algorithm]": Algorithm,
    "Strategies, for [strategy]": Strategy,
    "Client apps, for [app]": ClientApp,
}
_INSIDE: dict[object, str] = {dict: ".NAME.", list: "[].", tuple: "[]."}


def print_plugins() -> None:
    """A plugin that cannot be used is listed too, with the reason."""
    for title, base in _KINDS.items():
        out.print(title, style="bold underline")
        for name, points in plugins.installed(base).items():
            packages = ", ".join(sorted(map(plugins.package_of, points)))
            out.print("\n", plain(name, "bold"), plain(f" ({packages})", "dim"), sep="")
            _print_plugin(base, name)
        out.print()


def _print_plugin(base: Any, name: str) -> None:
    try:
        kind = plugins.find(base, name, None)
    except ValueError as error:
        out.print(Padding.indent(plain(f"Cannot be used: {error}", "red"), 2))
        return
    if summary := inspect.cleandoc(kind.__doc__ or "").partition("\n\n")[0].replace("\n", " "):
        out.print(Padding.indent(plain(summary), 2))
    table = Table.grid(padding=(0, 2))
    table.add_column(overflow="fold", max_width=34)
    rows = [(key + _default(field), _meaning(field)) for key, field in _options(kind, "", ())]
    # Rich takes the room for an empty column from the one before it, which then wraps.
    if explained := any(meaning for _, meaning in rows):
        table.add_column(overflow="fold")
    for option, meaning in rows:
        table.add_row(plain(option, "cyan"), *[plain(meaning)] * explained)
    if table.rows:
        out.print(Padding.indent(table, 4))


def _options(kind: type[Options], prefix: str, above: tuple[type, ...]) -> Iterator[tuple[str, FieldInfo]]:
    """Each option under its dotted key. A table that holds its own kind is not followed."""
    for name, field in kind.model_fields.items():
        key = prefix + (field.alias or name)
        yield key, field
        for inner in (field.annotation, *get_args(field.annotation)):
            if get_origin(inner) is None and inspect.isclass(inner) and issubclass(inner, Options):
                inside = key + _INSIDE.get(get_origin(field.annotation), ".")
                yield from () if inner in (kind, *above) else _options(inner, inside, (kind, *above))


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return " (required)"
    if field.default_factory or field.default is None or isinstance(field.default, Options):
        return ""
    return f" = {_text(field.default)}"


def _meaning(field: FieldInfo) -> str:
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    among = f"One of {', '.join(map(_text, choices))}." if choices else ""
    return f"{field.description or ''} {among}".strip()


def _text(value: object) -> str:
    return json.dumps(to_jsonable_python(value, serialize_unknown=True, bytes_mode="hex"), ensure_ascii=False)
