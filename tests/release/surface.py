"""The public surface as the code has it, and how that departs from surface.toml."""

import dataclasses
import inspect
import math
import re
import tomllib
from importlib import import_module
from importlib.metadata import distribution
from pathlib import Path
from typing import Literal, get_args, get_origin, get_type_hints

import typer
from pydantic import BaseModel

from fedcore.api import Algorithm, ClientApp, Job, Options, Schema, Strategy
from fedcore.api.scores import Scores
from fedcore.cli.main import app
from fedcore.disk import checkpoint, homes
from fedcore.network import frames, tokens, wire_pb2
from fedcore.network.server import home as server_home
from fedcore.network.server import job_store, rounds, status
from fedcore.server.state import Record, ServerState
from fedcore.simulation import resuming
from fedcore.storage import journal, models, registry, runs
from fedcore.sweep import spending
from fedcore.trusted import messages
from fedcore.trusted.client import state
from fedcore.trusted.outcome import Memory
from fedcore.trusted.owner import home as client_home
from fedcore.trusted.owner import last_model, ledger, peers
from fedcore.trusted.owner.policy import REFUSALS, Policy
from fedcore_clients.tables.sidecar import Sidecar
from tests.release.known_answers import known_answers

LISTED = tomllib.loads(Path(__file__).with_name("surface.toml").read_text(encoding="utf-8"))
REPOSITORY = Path(__file__).parents[2]
PACKAGES = [REPOSITORY / path for path in ("fedcore", "strategies/fedcore_strategies", "clients/fedcore_clients")]

_SIGNATURES = {"calls", "commands", "keys", "stored"}
_FIXED = {"hooks", "wire", "versions", "exit_statuses"}
_GROUPS = {Algorithm: "fedcore.algorithms", ClientApp: "fedcore.apps", Strategy: "fedcore.strategies"}
_STORED = {
    "simulation checkpoint": resuming.Checkpoint,
    "server checkpoint": rounds.Checkpoint,
    "server state": ServerState,
    "client state": state.ClientState,
    "client memory": Memory,
    "server.json": server_home.Settings,
    "status.json": status.Status,
    "client.json": client_home.Settings,
    "roster.json": client_home.Trust,
    "pending.json": client_home.Pending,
    "answer.json": client_home.OwnersAnswer,
    "approval.json": client_home.Approval,
    "peers.json": peers._Met,
    "sweep.json": spending.Account,
}


def breaks(found):
    """What would stop working for someone who relied on the list. Only the sections in `found` are looked at."""
    problems = []
    for section, items in found.items():
        for name, listed in LISTED[section].items():
            faults = _faults(section, listed, items[name]) if name in items else ["is gone"]
            problems += [f"{section}: {name} {fault}" for fault in faults]
    return problems


def additions(found):
    """What the code offers beyond the list, as the lines that would put it there."""
    lines = []
    for section, items in found.items():
        for name, now in items.items():
            listed = LISTED[section].get(name)
            if listed is None or (set(now) - set(listed) if isinstance(now, list) else now != listed):
                lines.append(f"[{section}] {name!r} = {now!r}")
    return lines


def declared():
    """Every section that takes no run to find."""
    exports = _exports()
    public = {
        f"{module}.{name}": getattr(import_module(module), name) for module in exports for name in exports[module]
    }
    tables = [*_tables("job", Job), *_tables("policy", Policy), *_tables("sidecar", Sidecar)]
    for point in distribution("fedcore-fl").entry_points.select(group="fedcore.schemas"):
        tables += _tables(f"{point.name} schema", point.load())
    fields = {f"{table}.{key}": field for table, kind in tables for key, field in _fields(kind).items()}
    commands = dict(_commands("fedcore", typer.main.get_command(app)))
    choices = {key: values for key, field in fields.items() if (values := _literals(field.annotation))}
    for name, command in commands.items():
        choices |= {f"{name} {p.opts[0]}": list(p.type.choices) for p in command.params if hasattr(p.type, "choices")}
    sources = "".join(path.read_text(encoding="utf-8") for package in PACKAGES for path in package.rglob("*.py"))
    return {
        "exports": exports,
        "members": dict(_members(public)),
        "calls": dict(_calls(public)),
        "hooks": {
            f"{base.__name__}.{hook}": _parameters(getattr(base, hook))
            for base in _GROUPS
            for hook in sorted(_hooks(base))
        }
        | {f"{base.__name__} requires": sorted(base.__abstractmethods__) for base in _GROUPS},
        "entry_points": {group: sorted(_plugins(base)) for base, group in _GROUPS.items()}
        | {"fedcore.schemas": sorted(distribution("fedcore-fl").entry_points.select(group="fedcore.schemas").names)},
        "commands": {name: _usage(command) for name, command in commands.items()},
        "environment": {"variables": sorted(set(re.findall(r'"(FEDCORE_[A-Z_]+)"', sources)))},
        "keys": {table: ["*", *(key + _default(f) for key, f in _fields(kind).items())] for table, kind in tables},
        "choices": choices
        | {"refusal codes": list(REFUSALS), "summary.json: status": _literals(journal.Status)}
        | {"metrics.jsonl: status": _literals(get_type_hints(Record)["status"])},
        "ranges": {key: ends for key, field in fields.items() if (ends := _range(field)) != [-math.inf, math.inf]},
        "versions": _versions(),
        "stored": {path: ["*", *names] for root, kind in _STORED.items() for path, names in _layout(root, kind)},
        "wire": dict(_wire()) | known_answers(),
    }


def _faults(section, listed, now):
    if section in _FIXED:
        return [f"was {listed}, and is {now}"] * (listed != now)
    if section == "ranges":
        return [f"has narrowed to {now}"] * (now[0] > listed[0] or now[1] < listed[1])
    if section not in _SIGNATURES:
        return [f"has lost {each}" for each in listed if each not in now]
    names = {each.partition("=")[0] for each in now}
    faults = [f"has lost {each}" for each in listed if each not in now and each not in names and each != "*"]
    faults += [f"now requires {each}" for each in now if "=" not in each and each not in listed and each != "*"]
    before = _positional(listed)
    return faults + [f"no longer starts with {before}"] * (_positional(now)[: len(before)] != before)


def _positional(signature):
    return [each.partition("=")[0] for each in signature[: [*signature, "*"].index("*")]]


def _exports():
    """A package that has `__all__` for the type checker's sake says that it is private."""
    found = {}
    for package in PACKAGES:
        for path in sorted(package.rglob("__init__.py")):
            if re.search(r"(?m)^__all__", path.read_text(encoding="utf-8")):
                name = ".".join(path.parent.relative_to(package.parent).parts)
                if not (module := import_module(name)).__doc__.startswith("Private. "):
                    found[name] = list(module.__all__)
    return found


def _own_classes(public):
    """Each under its shortest name. Of a built-in plugin, only the options and the hooks are public."""
    names = {kind: name for name, kind in reversed(public.items()) if inspect.isclass(kind)}
    return {name: kind for kind, name in reversed(names.items()) if name.startswith("fedcore.")}


def _members(public):
    for name, kind in _own_classes(public).items():
        if issubclass(kind, Exception):
            yield f"{name} is a", [parent.__name__ for parent in kind.__mro__[1:-2]]
        elif members := sorted(_attributes(kind)):
            yield name, members
    for name, kind in public.items():
        if not name.startswith("fedcore."):
            yield f"{name} is", [point for base in _GROUPS for point, each in _plugins(base).items() if each is kind]


def _hooks(base):
    return {
        name
        for name in {*vars(base), *(vars(Scores) if issubclass(base, Scores) else ())}
        if name[0] != "_" and inspect.isroutine(getattr(base, name))
    } - set(dir(Options))


def _attributes(kind):
    """Its own methods and properties, and those fields of a dataclass that no listed call shows."""
    names = set(vars(kind)) - set(dir(Options)) - (_hooks(kind) if kind in _GROUPS else set())
    if dataclasses.is_dataclass(kind):
        fields = {field.name for field in dataclasses.fields(kind)}
        names = names - fields if _is_built_by_users(kind) else names | fields
    return {name for name in names if not name.startswith("_")}


def _is_built_by_users(kind):
    return dataclasses.is_dataclass(kind) and not any(field.name[0] == "_" for field in dataclasses.fields(kind))


def _calls(public):
    yield from ((name, _parameters(each)) for name, each in public.items() if inspect.isfunction(each))
    for name, kind in _own_classes(public).items():
        if _is_built_by_users(kind):
            yield name, _parameters(kind)
        for member in sorted(_attributes(kind)):
            if inspect.isroutine(method := getattr(kind, member, None)):
                yield f"{name}.{member}", _parameters(method)


def _parameters(function):
    words = []
    for each in inspect.signature(function).parameters.values():
        if each.kind is each.KEYWORD_ONLY and "*" not in words:
            words.append("*")
        if each.name != "self":
            words.append(each.name + ("" if each.default is each.empty else f"={_shown(each.default)}"))
    return words


def _shown(default):
    is_plain = default is None or isinstance(default, bool | int | float | str | tuple | list | dict)
    return repr(default) if is_plain else "..."


def _commands(name, command):
    yield name, command
    for word, inner in getattr(command, "commands", {}).items():
        yield from _commands(f"{name} {word}", inner)


def _usage(command):
    def default(each):
        return "" if each.required else f"={_shown(each.default)}"

    arguments = [each for each in command.params if each.param_type_name == "argument"]
    flags = [flag + default(each) for each in command.params if each not in arguments for flag in each.opts]
    return [*((each.metavar or each.name).strip("[]") + default(each) for each in arguments), "*", *flags]


def _plugins(base):
    return {point.name: point.load() for point in distribution("fedcore-fl").entry_points.select(group=_GROUPS[base])}


def _fields(kind):
    return {field.alias or name: field for name, field in kind.model_fields.items()}


def _default(field):
    return "" if field.is_required() else f"={_shown(field.get_default(call_default_factory=True))}"


def _tables(name, kind):
    yield name, kind
    for key, field in _fields(kind).items():
        for inner in _classes_in(field.annotation):
            if inner in _GROUPS:
                for plugin, each in _plugins(inner).items():
                    yield from _tables(f"{name}.{key}({plugin})", each)
            elif issubclass(inner, Options):
                yield from _tables(f"{name}.{key}", inner)


def _classes_in(annotation):
    if inspect.isclass(annotation):
        yield annotation
    for inner in get_args(annotation):
        yield from _classes_in(inner)


def _literals(annotation):
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [value for inner in get_args(annotation) for value in _literals(inner)]


def _range(field):
    def bounds(*names):
        return [bound for rule in field.metadata for name in names if (bound := getattr(rule, name, None)) is not None]

    return [float(max(bounds("ge", "gt"), default=-math.inf)), float(min(bounds("le", "lt"), default=math.inf))]


def _layout(path, kind):
    """The fields of a record, and of those inside it that have no entry of their own."""
    if issubclass(kind, BaseModel):
        fields = {name: (field.annotation, field.is_required()) for name, field in kind.model_fields.items()}
    else:
        hints, parameters = get_type_hints(kind), inspect.signature(kind).parameters
        fields = {name: (hints[name], each.default is each.empty) for name, each in parameters.items()}
    yield path, [name if required else f"{name}=..." for name, (_, required) in fields.items()]
    for name, (annotation, _) in fields.items():
        for inner in _classes_in(annotation):
            is_record = dataclasses.is_dataclass(inner) or issubclass(inner, BaseModel)
            if is_record and inner not in (*_STORED.values(), messages.Tag):
                yield from _layout(f"{path}: {name}", inner)


def _wire():
    for name, message in wire_pb2.DESCRIPTOR.message_types_by_name.items():
        yield f"frame {name}", [f"{field.name}={field.number}" for field in message.fields]
    for kind in (messages.Tag, *get_args(messages.Request), *get_args(messages.Reply)):
        yield from _layout(f"message {kind.__name__}", kind)


def _versions():
    settings = {"job": Job, "policy": Policy, "sidecar": Sidecar, "schema": Schema}
    files = {
        "run folder": runs,
        "model": models,
        "checkpoint": checkpoint,
        "ledger": ledger,
        "registry": registry,
        "queue": job_store,
        "last-model": last_model,
        "sweep.json": spending,
    }
    return (
        {"protocol": frames.PROTOCOL, "token": tokens._PREFIX}
        | {name: kind.model_fields["format"].default for name, kind in settings.items()}
        | {name: module.FORMAT for name, module in files.items()}
        | {name: homes.format_of(kind) for name, kind in _STORED.items() if name.endswith(".json")}
    )
