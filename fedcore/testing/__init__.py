"""Checks for a plugin's own tests. Each raises `InputError`, naming the plugin and what is wrong with it."""

from fedcore.testing.algorithms import check_algorithm
from fedcore.testing.apps import check_app
from fedcore.testing.strategies import check_strategy

__all__ = ["check_algorithm", "check_app", "check_strategy"]
