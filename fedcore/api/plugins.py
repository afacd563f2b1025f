"""Finds a strategy or client app by the name that a job gives it, and the name of a given one."""

import hashlib
import importlib.util
import inspect
import sys
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from types import ModuleType
from typing import TypeVar

from fedcore.api.app import ClientApp
from fedcore.api.options import suggest
from fedcore.api.strategy import Strategy

Plugin = TypeVar("Plugin", ClientApp, Strategy)


def find(base: type[Plugin], name: str, folder: Path | None) -> type[Plugin]:
    """The class that `name` stands for. "file.py:Class" is looked for in `folder`, and refused if that is None."""
    path, _, attribute = name.rpartition(":")
    if path.endswith(".py"):
        if folder is None:
            raise ValueError("a deployed job can name only installed plugins. Install it as a package on every client.")
        found = getattr(_run_file((folder / path).resolve()), attribute, None)
    elif point := _installed(base).get(name):
        try:
            found = point.load()
        except Exception as error:
            raise ValueError(f'"{name}" is installed but fails to load ({type(error).__name__}: {error}).') from error
    else:
        raise ValueError(f'"{name}" is not installed. {suggest(name, _installed(base))}')
    if not (inspect.isclass(found) and issubclass(found, base)):
        raise ValueError(f'"{name}" is not a subclass of fedcore.{base.__name__}. Check the name of the class.')
    if inspect.isabstract(found):
        raise ValueError(f'"{name}" must define {", ".join(sorted(found.__abstractmethods__))}.')
    return found


def name_of(plugin: ClientApp | Strategy) -> str:
    """The name under which `find` finds this plugin's class again, if it lives in a package or a file."""
    kind = type(plugin)
    for name, point in _installed(ClientApp if isinstance(plugin, ClientApp) else Strategy).items():
        if getattr(sys.modules.get(point.module), point.attr or "", None) is kind:
            return name
    return f"{getattr(sys.modules.get(kind.__module__), '__file__', None) or kind.__module__}:{kind.__name__}"


@cache
def _installed(base: type) -> dict[str, EntryPoint]:
    group = "fedcore.apps" if base is ClientApp else "fedcore.strategies"
    return {point.name: point for point in entry_points(group=group)}


def _run_file(path: Path) -> ModuleType:
    try:
        source = path.read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read {path} ({error.strerror}). Paths are relative to the job file.") from error
    name = "fedcore_plugin_" + hashlib.sha256(bytes(path) + source).hexdigest()[:16]
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            # Compiled here because the bytecode cache misses an edit made within the same second.
            exec(compile(source, path, "exec"), module.__dict__)
        except Exception as error:
            del sys.modules[name]
            raise ValueError(f"{path} fails to load ({type(error).__name__}: {error}).") from error
    return sys.modules[name]
