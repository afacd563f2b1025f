"""`fedcore new --template`: a plugin's package, with a job, made-up data and a test."""

import builtins
import keyword
import math
import os
import random
import re
import shlex
import unicodedata
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from string import Template

from fedcore.api import plugins
from fedcore.api.errors import InputError
from fedcore.api.options import suggest
from fedcore.cli.console import show

_OWN = ("fl", "strategies", "clients")
"""With "fedcore_" in front, each is fedcore's own distribution or one of its packages."""
_ROWS = 1200


def write_package(folder: Path, kind: str) -> None:
    if kind not in plugins.KEYS:
        raise InputError(f'--template: there is no template "{kind}".\n{suggest(kind, plugins.KEYS)}')
    name = _name(folder, kind)
    module = f"fedcore_{name}"
    texts = {
        "pyproject.toml": _template("pyproject.toml"),
        f"{module}.py": _template(f"{kind}/plugin.py"),
        f"test_{name}.py": _template(f"{kind}/test.py"),
        "job.toml": _template(f"{kind}/job.toml"),
    }
    words = {
        "name": name,
        "module": module,
        "group": plugins.GROUPS[plugins.KEYS[kind]],
        "Class": _class_name(name, kind),
    }
    contents = {folder / file: Template(text).substitute(words) for file, text in texts.items()}
    contents[folder / "patients.csv"] = _patients()
    for path in contents:
        if os.path.lexists(path):
            raise InputError(f"{path} exists, and is never overwritten.\nChoose another folder, or delete it first.")
    if name in _OWN or name in plugins.installed(plugins.KEYS[kind]):
        raise InputError(f'{folder}: the plugin is named after its folder, and "{name}" is taken.\nChoose another.')
    _write(folder, contents)
    steps = (
        f'Wrote the {kind} "{name}" in {folder}. Its code is {module}.py. Next:',
        f"  cd {shlex.quote(str(folder))}",
        "  fedcore simulate job.toml --out run",
        "  pytest",
        "  pip install --editable .",
    )
    for line in steps:
        show(line)


def _name(folder: Path, kind: str) -> str:
    """The folder's name, as far as it can be that of a module, a distribution and an entry point."""
    text = unicodedata.normalize("NFKD", Path(os.path.normpath(folder.absolute())).name).encode("ascii", "ignore")
    name = "_".join(re.findall("[a-z0-9]+", text.decode().lower()[:40])).removeprefix("fedcore_")
    return name or f"my_{kind}"


def _class_name(name: str, kind: str) -> str:
    camel = "".join(word.capitalize() for word in name.split("_"))
    imports = re.findall(r"(?m)^from .*", _template(f"{kind}/plugin.py") + _template(f"{kind}/test.py"))
    taken = {*re.findall(r"\w+", " ".join(imports)), *keyword.kwlist, *dir(builtins)}
    # pytest would take a class named Test… for a test.
    return f"My{camel}" if camel in taken or camel[0].isdigit() or camel.startswith("Test") else camel


def _template(name: str) -> str:
    return (files("fedcore.cli") / "templates" / f"{name}.template").read_text(encoding="utf-8")


def _patients() -> str:
    draw, lines = random.Random(0), ["age,pressure,sick"]
    for _ in range(_ROWS):
        age, pressure = draw.randint(20, 90), draw.randint(90, 190)
        risk = 1 / (1 + math.exp(-(age - 55) / 10 - (pressure - 140) / 20))
        lines.append(f"{age},{pressure},{int(draw.random() < risk)}")
    return "\n".join(lines) + "\n"


def _write(folder: Path, contents: dict[Path, str]) -> None:
    """All of the files, or none."""
    made: list[Path] = []
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path, text in contents.items():
            with path.open("xb") as file:
                made.append(path)
                file.write(text.encode())
    except OSError as error:
        for path in made:
            with suppress(OSError):
                path.unlink()
        raise InputError(f"{folder}: cannot write in this folder ({error.strerror}).\nChoose another.") from None
