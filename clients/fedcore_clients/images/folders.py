"""A folder of images, with a subfolder for each class."""

import os
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from fedcore.api import InputError
from fedcore_clients.images import pixels
from fedcore_clients.images.pixels import Bytes, Shape, Unreadable
from fedcore_clients.tables import natural_order
from fedcore_clients.tables.spelling import count_of

_CLUTTER = frozenset({"thumbs.db", "desktop.ini", "__macosx", "@eadir"})
_SPLITS = frozenset({"train", "training", "test", "testing", "val", "valid", "validation"})
_MOST_PROBLEMS = 10


def key(name: str) -> str:
    """Equal for names that differ only in case, outer spaces, or how a file system stores accents."""
    return unicodedata.normalize("NFC", name).strip().casefold()


def printable(name: str) -> str:
    """A file's name as text, even if its bytes are in another encoding than the system's."""
    return unicodedata.normalize("NFC", name.encode(errors="replace").decode())


def pictures(folder: Path) -> tuple[list[Path], list[str]]:
    """The image files at any depth, in an order that no file system changes, and a note on the other files."""
    files = sorted(_walk(folder), key=lambda file: (list(map(printable, file.parts)), file))
    others = [file for file in files if file.suffix.lower() not in pixels.ENDINGS]
    endings = ", ".join(sorted(pixels.ENDINGS))
    if len(others) == len(files):
        found = f", only files such as {others[0].relative_to(folder)}" if others else ""
        raise InputError(f"{folder}: holds no images{found}.\nSave them with one of the endings {endings}.")
    notes = _left_out(folder, others, "with an ending that is not read")
    return [file for file in files if file.suffix.lower() in pixels.ENDINGS], notes


def by_class(folder: Path) -> tuple[dict[str, list[Path]], list[str]]:
    files, notes = pictures(folder)
    groups: dict[str, list[Path]] = {}
    loose: list[Path] = []
    for file in files:
        first, *rest = file.relative_to(folder).parts
        (groups.setdefault(printable(first), []) if rest else loose).append(file)
    if not groups:
        raise InputError(f"{folder}: its images have no classes.\nPut them in a subfolder for each, as in cat/1.jpg.")
    return groups, notes + _left_out(folder, loose, "in no class's folder")


def classes_of(folder: Path, names: Iterable[str]) -> list[str]:
    found = natural_order(names)
    if {key(name) for name in found} <= _SPLITS:
        raise InputError(
            f'{folder}: "{found[0]}" looks like a part of a split, not a class.\n'
            "Name the folder that holds the classes' folders, or list app.classes if these are the classes."
        )
    return list(found)


def labelled(folder: Path, classes: Sequence[str], shape: Shape) -> tuple[Bytes, list[int], list[str]]:
    groups, notes = by_class(folder)
    places = {key(name): place for place, name in enumerate(classes)}
    if unknown := [name for name in groups if key(name) not in places]:
        more = f", nor are {len(unknown) - 1} more" if len(unknown) > 1 else ""
        agreed = ", ".join(classes[:20]) + (", …" if len(classes) > 20 else "")
        raise InputError(
            f'{folder}: the folder "{unknown[0]}" is not one of the job\'s classes ({agreed}){more}.\n'
            "Rename it, move it away, or add it to app.classes."
        )
    images, remarks = read_all(folder, [file for files in groups.values() for file in files], shape)
    return images, [places[key(name)] for name, files in groups.items() for _ in files], notes + remarks


def read_all(folder: Path, files: Sequence[Path], shape: Shape) -> tuple[Bytes, list[str]]:
    images = pixels.room_for(len(files), shape, folder)
    problems: list[str] = []
    odd: dict[str, list[Path]] = {}
    for place, file in enumerate(files):
        try:
            images[place], remarks = pixels.read(file, shape)
        except Unreadable as problem:
            problems.append(f"{file}: {problem}")
            if len(problems) == _MOST_PROBLEMS:
                problems.append("The files after these were not tried.")
                break
        else:
            for remark in remarks:
                odd.setdefault(remark, []).append(file)
    if problems:
        raise InputError("\n".join([*problems, "Replace each with a sound 8-bit PNG or JPEG, or remove it."]))
    return images, [
        f"{folder}: in {count_of(len(some), 'image')}, such as {some[0].relative_to(folder)}, {remark}."
        for remark, some in odd.items()
    ]


def shapes(files: Iterable[Path]) -> Iterator[Shape]:
    for file in files:
        try:
            yield pixels.shape_of(file)
        except Unreadable:
            continue  # `read_all` reports it, with the others.


def _walk(folder: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename}: cannot be listed: {error.strerror}.\nCheck its permissions.") from error

    seen: dict[str, str] = {}
    for root, subfolders, files in os.walk(folder, onerror=refuse, followlinks=True):
        if (first := seen.setdefault(os.path.realpath(root), root)) != root:
            raise InputError(f"{root}: is the same folder as {first}, so its images would repeat.\nRemove the link.")
        subfolders[:] = sorted(filter(_is_wanted, subfolders))
        yield from (Path(root, name) for name in filter(_is_wanted, files))


def _is_wanted(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _CLUTTER


def _left_out(folder: Path, files: Sequence[Path], reason: str) -> list[str]:
    if not files:
        return []
    return [f"{folder}: left out {count_of(len(files), 'file')} {reason}, such as {files[0].relative_to(folder)}."]
