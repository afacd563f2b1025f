"""What a client's `--data` says: which copy of the project runs, and with what `node_config`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import Field

from fedcore.api import jobfile
from fedcore.api.errors import InputError
from fedcore.api.options import JobPath, Options
from fedcore.flower.options import Settings
from fedcore.flower.project import MANIFEST, Config, Project, Value


class NodeFile(Options):
    format: Literal[1] = 1
    project: JobPath | None = Field(None, description="The folder of this client's copy of the project.")
    allow_text: tuple[str, ...] = Field((), description="The keys that a server may set to text of its choice.")
    node_config: Settings = Field({}, description="Handed to the ClientApp, as by Flower's `--node-config`.")


@dataclass(frozen=True)
class Node:
    project: Project
    node_config: Config
    run_config: Config


def read_node(path: Path, index: int, count: int) -> NodeFile:
    """`path` is a node file, or else the data itself, which may be the project's folder."""
    if not path.exists():
        raise InputError(f"{path}: there is no such file or folder.\nCheck the path.")
    path = path.parent if path.name == MANIFEST else path
    given = (
        jobfile.load(NodeFile, path, {})
        if path.suffix == ".toml" and path.is_file()
        else NodeFile.model_construct(
            project=path if (path / MANIFEST).is_file() else None, node_config={"data-path": str(path)}
        )
    )
    return given.model_copy(
        update={"node_config": {"partition-id": index, "num-partitions": count} | given.node_config}
    )


def require_no_strange_text(node: NodeFile, project: Project, *settings: Mapping[str, Value]) -> None:
    """A project may take text for a file, a module or a model to download, and those are not the server's to choose."""
    for config in settings:
        for key, value in config.items():
            if isinstance(value, str) and key not in node.allow_text and value != project.defaults.get(key):
                raise InputError(
                    f"The job sets {key!r} to the text {value!r}, which could name code or a file.\n"
                    "If the server may choose it, list the key under allow_text in this client's node file."
                )
