"""The last model that a deployed client got, as bare bytes that go to and from its tensors without a copy.

The file needs no checksum. A client tells the server the hash of whatever it holds, and gets the whole model if the
server does not know it.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedcore.engine.downloads import Version, working_version
from fedcore.engine.plan import Plan
from fedcore.storage.files import replace_file

FORMAT = 1
_MAGIC = f"fedcore kept model {FORMAT}\n".encode()


def write(path: Path, version: Version) -> None:
    parts = [_bytes_of(tensor.contiguous()) for _, tensor in sorted(version.model.items())]
    replace_file(path, _MAGIC, *parts, mode=0o600)


def read(path: Path, plan: Plan) -> Version | None:
    """What a client starts with, for a fresh plan of its own. With no usable file that is the job's first model."""
    version = working_version(plan)
    if version is None:
        return None
    size = len(_MAGIC) + sum(tensor.nbytes for tensor in version.model.values())
    with suppress(OSError), path.open("rb") as file:
        if path.stat().st_size == size and file.read(len(_MAGIC)) == _MAGIC:
            with version.overwritten():
                for _, tensor in sorted(version.model.items()):
                    file.readinto(_bytes_of(place := tensor.contiguous()))
                    tensor.copy_(place)
    return version


def _bytes_of(tensor: Tensor) -> Any:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data
