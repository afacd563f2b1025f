"""TOML with one line for each key, so that a draft's reader can delete a column or comment it out."""

from collections.abc import Mapping
from typing import Any

import tomli_w

# TOML allows these unescaped, but a terminal or an editor would act on them.
_CONTROLS = {ord("\t"): "\\t"} | {code: f"\\u{code:04x}" for code in range(0x80, 0xA0)}


def pair(name: str, value: Any) -> str:
    return f"{toml_key(name)} = {_inline(value)}"


def toml_key(name: str) -> str:
    return tomli_w.dumps({name: 0}).removesuffix(" = 0\n").translate(_CONTROLS)


def _inline(value: Any) -> str:
    """tomli-w would give each item of a list a line, and each table a header."""
    if isinstance(value, Mapping):
        return f"{{ {', '.join(pair(*item) for item in value.items())} }}" if value else "{}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_inline, value))}]"
    line = tomli_w.dumps({"value": value if isinstance(value, int | float) else str(value)})
    return line.removeprefix("value = ").removesuffix("\n").translate(_CONTROLS)
