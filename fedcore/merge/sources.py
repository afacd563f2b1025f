"""What a MODEL may be: a safetensors file, a run folder, or a Hugging Face folder, sharded or not."""

from dataclasses import dataclass
from pathlib import Path

from fedcore.api.errors import InputError
from fedcore.disk.homes import JOB
from fedcore.merge.sidefiles import Settings, read_json, settings_in
from fedcore.merge.tensorfiles import PICKLE_CURE, Stored, read_header, unreadable
from fedcore.storage import models
from fedcore.storage.runs import MODEL, PERSONAL_MODEL

_INDEX = ".safetensors.index.json"
NAMES = (PERSONAL_MODEL, MODEL, "model" + _INDEX, "adapter_model.safetensors")
"""A folder's model is the first of these that it has."""

_PICKLES = {".bin", ".pt", ".pth", ".ckpt", ".pkl"}


@dataclass(frozen=True)
class Source:
    path: Path
    """As it was given."""
    tensors: dict[str, Stored]
    metadata: dict[str, str]
    settings: dict[str, Settings]
    """What the files beside the weights say about their meaning."""


def open_source(path: Path) -> Source:
    try:
        file = _find(path) if path.is_dir() else path
        if not file.is_file():
            cure = "Give a safetensors file or a model's folder. Download a Hugging Face model to a folder first."
            raise InputError(f"{file}: there is no such file or folder.\n{cure}")
        tensors, metadata = _read_shards(file) if file.name.endswith(_INDEX) else read_header(file)
    except OSError as error:
        raise unreadable(path, error) from None
    if not tensors:
        raise InputError(f"{file}: this holds no tensors.\nGive a trained model.")
    models.require_format(file, metadata)
    is_folders_model = path.is_dir() or file.name in NAMES
    return Source(path, tensors, metadata, settings_in(file.parent) if is_folders_model else {})


def _find(folder: Path) -> Path:
    held = sorted(entry.name for entry in folder.iterdir())
    indexes = [name for name in held if name.endswith(_INDEX)]
    files = [name for name in held if name.endswith(".safetensors")]
    found = [name for name in NAMES if name in held][:1] or indexes or files
    if len(found) == 1:
        return folder / found[0]
    if found:
        cure = f"Name one file, or if they are shards, restore model{_INDEX}."
        raise InputError(f"{folder}: this folder has both {found[0]} and {found[1]}.\n{cure}")
    if pickles := [name for name in held if Path(name).suffix in _PICKLES]:
        raise InputError(f"{folder / pickles[0]}: this is a pickle, which fedcore never opens.\n{PICKLE_CURE}")
    if JOB in held:
        raise InputError(f"{folder}: there is no model here yet.\nGive the folder of a finished training run.")
    raise InputError(f"{folder}: this folder has no safetensors file.\nGive a run's or a Hugging Face model's folder.")


def _read_shards(index: Path) -> tuple[dict[str, Stored], dict[str, str]]:
    cure = "Copy or download the model's folder again."
    homes = read_json(index).get("weight_map")
    if not isinstance(homes, dict) or not all(isinstance(shard, str) for shard in homes.values()):
        raise InputError(f'{index}: this is not JSON with a "weight_map" from tensors to files.\n{cure}')
    beside = {entry.name for entry in index.parent.iterdir() if entry.is_file()}
    tensors: dict[str, Stored] = {}
    metadata: dict[str, str] = {}
    for shard in sorted(set(homes.values())):
        if shard not in beside:
            raise InputError(f'{index}: the shard "{shard}" is not in this folder.\n{cure}')
        held, noted = read_header(index.parent / shard)
        if strays := held.keys() ^ {name for name, home in homes.items() if home == shard}:
            raise InputError(f'{index}: this index and {shard} disagree on where "{min(strays)}" is.\n{cure}')
        tensors, metadata = tensors | held, noted | metadata
    return tensors, metadata
