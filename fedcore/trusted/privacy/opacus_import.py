"""Loads Opacus without its side effect."""

import logging
from functools import cache
from importlib import import_module


@cache
def load_opacus() -> None:
    """Its import configures the root logger unless that has a handler, which would void a user's own later set-up."""
    root, decoy = logging.getLogger(), logging.NullHandler()
    root.addHandler(decoy)
    try:
        import_module("opacus")
    finally:
        root.removeHandler(decoy)
