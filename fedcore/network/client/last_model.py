"""The last model that a client got, kept so that after a restart it downloads only what it lacks."""

import logging
from contextlib import suppress
from pathlib import Path

from fedcore.aggregation.weights import outline, snapshot
from fedcore.api.errors import InputError, RunError
from fedcore.engine.downloads import Version
from fedcore.engine.plan import Plan
from fedcore.storage import checkpoint

log = logging.getLogger("fedcore")

FILE = "last-model"


def read(folder: Path, plan: Plan) -> Version | None:
    """Or else the job's first model, so call it before `plan.model` is trained."""
    if not plan.keeps_model:
        return None
    if (folder / FILE).exists():
        try:
            kept = checkpoint.read(folder / FILE, Version, "The model will be downloaded again.")
            if outline(kept.model) == outline(plan.weights.shared):
                return kept
        except InputError as error:
            log.warning("%s", error)
    return Version.of(snapshot(plan.weights.shared))


def write(folder: Path, version: Version) -> None:
    try:
        checkpoint.write(folder / FILE, version, mode=0o600)
    except RunError:
        log.warning("%s cannot be written, so a restart will cost a larger download.", folder / FILE)


def forget(folder: Path) -> None:
    with suppress(OSError):
        (folder / FILE).unlink()
