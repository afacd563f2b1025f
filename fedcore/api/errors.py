"""Errors meant for a person. Each message says where, what, and what to do."""

from collections.abc import Iterator
from contextlib import contextmanager


class FedcoreError(Exception):
    """Base of every error that fedcore explains; the command line prints it without a traceback."""


class InputError(FedcoreError):
    """Bad input or a refusal. Commands exit with status 2."""


class RunError(FedcoreError):
    """A run that started and could not finish. Commands exit with status 1."""


class PluginError(InputError):
    """A strategy or client app broke its contract."""

    def __init__(self, plugin: object, hook: str, problem: str) -> None:
        super().__init__(f"{type(plugin).__name__}.{hook}: {problem}")


@contextmanager
def blame(plugin: object, hook: str) -> Iterator[None]:
    """Reports an exception from a plugin's hook against that hook."""
    try:
        yield
    except FedcoreError:
        raise
    except Exception as error:
        raise PluginError(plugin, hook, f"raised {type(error).__name__}: {error}") from error
