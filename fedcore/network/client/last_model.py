"""The last model that a client got, kept so that after a restart it downloads only what it lacks."""

import logging
from contextlib import suppress
from pathlib import Path

from fedcore.api.errors import RunError
from fedcore.engine.downloads import Version
from fedcore.engine.plan import Plan
from fedcore.storage import kept

log = logging.getLogger("fedcore")

FILE = "last-model"


def read(folder: Path, plan: Plan) -> Version | None:
    return kept.read(folder / FILE, plan)


def write(folder: Path, version: Version) -> None:
    try:
        kept.write(folder / FILE, version)
    except RunError:
        log.warning("%s cannot be written, so a restart will cost a larger download.", folder / FILE)


def forget(folder: Path) -> None:
    with suppress(OSError):
        (folder / FILE).unlink()
