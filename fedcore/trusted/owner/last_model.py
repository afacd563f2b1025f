"""The last model that a client got, kept so that after a restart it downloads only what it lacks.

The file needs no checksum. A client tells the server the hash of whatever it holds, and gets the whole model if the
server does not know it.
"""

import logging
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

from fedcore.api.errors import RunError
from fedcore.codecs import tensorfile
from fedcore.disk.files import replace_file
from fedcore.trusted.client.downloads import Version, working_version
from fedcore.trusted.work.workspace import Workspace

log = logging.getLogger("fedcore")

FILE = "last-model"
FORMAT = 2
_METADATA = {"fedcore_format": str(FORMAT)}


def read(folder: Path, workspace: Workspace) -> Version | None:
    """What a client starts with, in a fresh workspace. With no usable file that is the job's first model."""
    if not workspace.contract.keeps_model:
        return None
    version = working_version(workspace.job, workspace.model)
    # Not mapped, so that only one tensor at a time is held twice.
    with suppress(OSError, SafetensorError), safe_open(folder / FILE, "pt", backend="pread") as file:
        shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.offset_keys()}
        if file.metadata() == _METADATA and shapes == {name: tensor.shape for name, tensor in version.model.items()}:
            with version.overwritten():
                for name, tensor in version.model.items():
                    tensor.copy_(file.get_tensor(name))
    return version


def write(folder: Path, version: Version) -> None:
    try:
        replace_file(folder / FILE, *tensorfile.parts(version.model, _METADATA), mode=0o600)
    except RunError:
        log.warning("%s cannot be written, so a restart will cost a larger download.", folder / FILE)


def forget(folder: Path) -> None:
    with suppress(OSError):
        (folder / FILE).unlink()
