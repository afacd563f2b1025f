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
from fedcore.api.errors import describe
from fedcore.api.options import Options, suggest
from fedcore.api.strategy import Strategy

Plugin = TypeVar("Plugin", ClientApp, Strategy)


def find(base: type[Plugin], name: str, folder: Path | None) -> type[Plugin]:
    """The class that `name` stands for. "file.py:Class" is looked for in `folder`, and refused if that is None."""
    path, _, attribute = name.rpartition(":")
    if path.endswith(".py"):
        if folder is None:
            raise ValueError("a deployed job can name only installed plugins. Install it as a package on every client.")
        found = _class_in((folder / Path(path).expanduser()).resolve(), attribute, base)
    elif name.endswith(".py"):
        raise ValueError(f'"{name}" names no class. Write "{name}:ClassName".')
    elif point := _installed(base).get(name):
        try:
            found = point.load()
        except Exception as error:
            raise ValueError(f'"{name}" is installed but fails to load ({type(error).__name__}: {error}).') from error
    elif path:
        raise ValueError(f'"{name}" is in no file. Put the class in one, and write "file.py:{attribute}".')
    else:
        raise ValueError(f'"{name}" is not installed. {suggest(name, _installed(base))}')
    if not (inspect.isclass(found) and issubclass(found, base)):
        raise ValueError(f'"{name}" is not a subclass of fedcore.{base.__name__}. Check the name of the class.')
    if inspect.isabstract(found):
        raise ValueError(f'"{name}" must define {", ".join(sorted(found.__abstractmethods__))}.')
    check(found)
    return found


def check(kind: type[Options]) -> None:
    """Refuses a plugin that would run, but not as its author meant."""
    if "name" in kind.model_fields:
        raise ValueError(f'{kind.__name__} has an option "name", which is the key that names a plugin. Rename it.')
    if not issubclass(kind, Strategy):
        return
    hooks = _methods(Strategy) - set(dir(Options))
    strays = _methods(kind) - set(dir(Strategy)) - kind.__pydantic_decorators__.model_validators.keys()
    if strays and all(getattr(kind, hook) is getattr(Strategy, hook) for hook in hooks):
        stray = min(strays)
        raise ValueError(f'{kind.__name__} defines "{stray}" but no hook, so it is FedAvg. {suggest(stray, hooks)}')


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


def _methods(kind: type) -> set[str]:
    return {name for name, _ in inspect.getmembers_static(kind, inspect.isfunction) if not name.startswith("_")}


def _class_in(path: Path, name: str, base: type) -> object:
    members = vars(_run_file(path))
    if name in members:
        return members[name]
    known = [key for key, value in members.items() if inspect.isclass(value) and base in value.__mro__[1:]]
    cure = suggest(name, known) if known else f"Define it there, as a subclass of fedcore.{base.__name__}."
    raise ValueError(f'{path.name} has no class "{name}". {cure}')


def _run_file(path: Path) -> ModuleType:
    try:
        source = path.read_bytes()
    except OSError as error:
        cure = "Correct the path; a relative one starts from the job file's folder."
        raise ValueError(f"cannot read {path} ({error.strerror}). {cure}") from error
    # The file may import its neighbours, as a script does. They come last, so that they hide no installed package.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    name = "fedcore_plugin_" + hashlib.sha256(bytes(path) + source).hexdigest()[:16]
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            # Compiled here because the bytecode cache misses an edit made within the same second.
            exec(compile(source, path, "exec", dont_inherit=True), module.__dict__)
        except BaseException as error:
            del sys.modules[name]
            if isinstance(error, Exception):
                raise ValueError(f"{path} fails to load: {describe(error, str(path))}.") from error
            raise
    return sys.modules[name]
