"""Compares a job with one that was written down, perhaps by an earlier release that had fewer options."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from fedcore.api import plugins
from fedcore.api.job import Job
from fedcore.api.options import Options


class Difference(NamedTuple):
    key: str
    written: Any
    now: Any


def as_table(job: Job, *, without_defaults: bool = False) -> dict[str, Any]:
    """Unlike a job file, it has None for each key that is not set."""
    how: dict[str, Any] = {"mode": "json", "by_alias": True, "exclude_defaults": without_defaults}
    table = job.model_dump(exclude=set(plugins.KEYS), **how)
    for key in job.model_dump(include=set(plugins.KEYS), exclude_none=True):
        plugin = getattr(job, key)
        table[key] = {"name": plugins.name_of(plugin)} | plugin.model_dump(**how)
    return table


def differences(written: dict[str, Any], job: Job) -> Iterator[Difference]:
    """A key that `written` lacks is no difference while it has its default, which means "as before it was added"."""
    return _compare((), written, as_table(job), as_table(job, without_defaults=True))


def reorderings(written: dict[str, Any], job: Job) -> Iterator[Difference]:
    """The order of an app's named tables, such as its columns, decides which weight is whose."""
    for name, now in job.app:
        was = written["app"].get(name)
        are_tables = isinstance(now, dict) and all(isinstance(table, Options) for table in now.values())
        if are_tables and isinstance(was, dict) and list(was) != list(now):
            yield Difference(f"app.{name}", list(was), list(now))


def _compare(path: tuple[str, ...], written: Any, now: Any, chosen: Any) -> Iterator[Difference]:
    """`chosen` is `now` without the defaults, or None if that leaves nothing."""
    if isinstance(written, dict) and isinstance(now, dict):
        chosen = chosen or {}
        for key in sorted(written.keys() | chosen.keys()):
            yield from _compare((*path, key), written.get(key), now.get(key), chosen.get(key))
    elif isinstance(written, list) and isinstance(now, list) and len(written) == len(now):
        items = zip(written, now, chosen or [None] * len(now), strict=True)
        if any(any(_compare(path, *item)) for item in items):
            yield Difference(".".join(path), written, now)
    elif written != now:
        yield Difference(".".join(path), written, now)
