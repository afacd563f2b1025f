"""The last model that a deployed client got, as a safetensors file.

The file needs no checksum. A client tells the server the hash of whatever it holds, and gets the whole model if the
server does not know it.
"""

from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

from fedcore.engine import tensorfile
from fedcore.engine.downloads import Version, working_version
from fedcore.engine.plan import Plan
from fedcore.storage.files import replace_file

FORMAT = 2
_METADATA = {"fedcore_format": str(FORMAT)}


def write(path: Path, version: Version) -> None:
    replace_file(path, *tensorfile.parts(version.model, _METADATA), mode=0o600)


def read(path: Path, plan: Plan) -> Version | None:
    """What a client starts with, for a fresh plan of its own. With no usable file that is the job's first model."""
    version = working_version(plan)
    if version is None:
        return None
    # Not mapped, so that only one tensor at a time is held twice.
    with suppress(OSError, SafetensorError), safe_open(path, "pt", backend="pread") as file:
        shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.offset_keys()}
        if file.metadata() == _METADATA and shapes == {name: tensor.shape for name, tensor in version.model.items()}:
            with version.overwritten():
                for name, tensor in version.model.items():
                    tensor.copy_(file.get_tensor(name))
    return version
