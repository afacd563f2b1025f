"""Makes a folder's plugins count as installed, for the length of a test."""

import sys
from contextlib import contextmanager
from unittest import mock

from fedcore.api import plugins


@contextmanager
def on_the_path(folder):
    """Afterwards, what was imported from the folder is forgotten."""
    try:
        with mock.patch.object(sys, "path", [str(folder), *sys.path]):
            plugins._installed.cache_clear()
            yield
    finally:
        plugins._installed.cache_clear()
        for file in folder.glob("*.py"):
            sys.modules.pop(file.stem, None)


def register(folder, package, entry_points):
    """Writes what pip would. `entry_points` maps each group to its names and values."""
    (info := folder / f"{package}-1.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
    groups = [[f"[{group}]", *map(" = ".join, points.items())] for group, points in entry_points.items()]
    (info / "entry_points.txt").write_text("".join(f"{line}\n" for lines in groups for line in lines))
