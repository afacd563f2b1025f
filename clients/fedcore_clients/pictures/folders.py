"""A folder of images, with a subfolder for each class, and in those perhaps one for each patient."""

import hashlib
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from fedcore.api import InputError
from fedcore_clients.pictures import pixels
from fedcore_clients.pictures.pixels import Bytes, Shape, Unreadable
from fedcore_clients.pictures.walking import files_in, printable
from fedcore_clients.tables import natural_order
from fedcore_clients.tables.spelling import count_of

_SPLITS = frozenset({"train", "training", "test", "testing", "val", "valid", "validation"})
_MOST_PROBLEMS = 10
_FEW_SUBFOLDERS = 10
_MANY_IMAGES = 20


class Picture(NamedTuple):
    """An image file in a class's folder."""

    file: Path
    label: str
    """The name of the class's folder."""
    subfolder: str | None
    """The name of the folder next below that one, if the image is in one."""

    @property
    def unit(self) -> str:
        """The patient's folder, in whichever class; or else the image itself. It follows from the path alone."""
        name = key(self.subfolder) if self.subfolder else f"{self.label}/{self.file.name}"
        return hashlib.blake2b(name.encode(errors="surrogatepass"), digest_size=16).hexdigest()


class Decoded(NamedTuple):
    images: Bytes
    digests: dict[Path, bytes]
    """A hash of each file that could be read, in the order of `images`."""
    notes: list[str]


def key(name: str) -> str:
    """Equal for names that differ only in case, outer spaces, or how a file system stores accents."""
    return unicodedata.normalize("NFC", name).strip().casefold()


def images_in(folder: Path, lenient: bool = False) -> tuple[list[Path], list[str]]:
    """The image files at any depth, and notes on the others. Unless `lenient`, there must be some."""
    files, skipped = files_in(folder, lenient)
    others = [file for file in files if file.suffix.lower() not in pixels.ENDINGS]
    if len(others) == len(files) and not lenient:
        found = f", only files such as {others[0].relative_to(folder)}" if others else ""
        endings = ", ".join(sorted(pixels.ENDINGS))
        raise InputError(f"{folder}: holds no images{found}.\nSave them with one of the endings {endings}.")
    notes = left_out(folder, others, "with an ending that is not read")
    notes += left_out(folder, skipped, "that cannot be listed, or that a link would repeat", "path")
    return [file for file in files if file.suffix.lower() in pixels.ENDINGS], notes


def pictures_in(folder: Path, lenient: bool = False) -> tuple[list[Picture], list[str]]:
    files, notes = images_in(folder, lenient)
    pictures, loose = [], []
    for file in files:
        if above := file.parts[len(folder.parts) : -1]:
            pictures.append(Picture(file, above[0], above[1] if len(above) > 1 else None))
        else:
            loose.append(file)
    if not (pictures or lenient):
        raise InputError(f"{folder}: its images have no classes.\nPut them in a subfolder for each, as in cat/1.jpg.")
    return pictures, notes + left_out(folder, loose, "in no class's folder")


def holds_mostly_pictures(folder: Path) -> bool:
    """Whether images in subfolders are a third of the files or more. Each may have notes and a mask beside it."""
    files = [file for file in files_in(folder, lenient=True)[0] if file.parent != folder]
    return 0 < len(files) <= 3 * sum(file.suffix.lower() in pixels.ENDINGS for file in files)


def classes_of(folder: Path, pictures: Iterable[Picture]) -> list[str]:
    found = natural_order({printable(picture.label) for picture in pictures})
    if {key(name) for name in found} <= _SPLITS:
        raise InputError(
            f'{folder}: "{found[0]}" looks like a part of a split, not a class.\n'
            "Name the folder that holds the classes' folders, or list app.classes if these are the classes."
        )
    return found


def targets(pictures: Sequence[Picture], classes: Sequence[str]) -> dict[Picture, int]:
    """For each picture that is in one of these classes, the class's place."""
    places = {key(name): place for place, name in enumerate(classes)}
    return {each: places[name] for each in pictures if (name := key(printable(each.label))) in places}


def unlike_patients(pictures: Sequence[Picture]) -> str | None:
    """Why the subfolders seem to be batches or sites, if they do: most images are in a few large ones, or a split's."""
    sizes = Counter(key(picture.subfolder) for picture in pictures if picture.subfolder)
    largest = [(name, size) for name, size in sizes.most_common(_FEW_SUBFOLDERS) if size >= _MANY_IMAGES]
    suspects = dict(largest if len(largest) < _FEW_SUBFOLDERS else ()) | {n: sizes[n] for n in sizes if n in _SPLITS}
    if 2 * (held := sum(suspects.values())) <= len(pictures):
        return None
    where = f'{count_of(len(suspects), "subfolder")}, such as "{printable(min(suspects))}"'
    return f"{held:,} of its {len(pictures):,} images are in {where}, which may be batches or sites and not patients"


def read_all(folder: Path, files: Sequence[Path], shape: Shape, lenient: bool = False) -> Decoded:
    """`lenient` leaves out the files that cannot be read, and sets no limit on their number."""
    images = pixels.estimate_for(len(files), shape, None if lenient else folder)
    digests: dict[Path, bytes] = {}
    problems: list[str] = []
    odd: dict[str, list[Path]] = {}
    for file in files:
        try:
            images[len(digests)], remarks = pixels.read(file, shape)
            digests[file] = pixels.digest(file)
        except Unreadable as problem:
            problems.append(f"{file}: {problem}")
            if len(problems) == _MOST_PROBLEMS and not lenient:
                problems.append("The files after these were not tried.")
                break
        else:
            for remark in remarks:
                odd.setdefault(remark, []).append(file)
    if problems and not lenient:
        raise InputError("\n".join([*problems, "Replace each with a sound 8-bit PNG or JPEG, or remove it."]))
    notes = [
        f"{folder}: in {count_of(len(some), 'image')}, such as {some[0].relative_to(folder)}, {remark}."
        for remark, some in odd.items()
    ]
    if problems:
        notes.append(f"{folder}: left out {count_of(len(problems), 'unreadable image')}, such as {problems[0]}")
    return Decoded(images[: len(digests)], digests, notes)


def shapes(files: Iterable[Path]) -> Iterator[Shape]:
    for file in files:
        try:
            yield pixels.shape_of(file)
        except Unreadable:
            continue  # `read_all` reports it, with the others.


def left_out(folder: Path, paths: Sequence[Path], reason: str, noun: str = "file") -> list[str]:
    if not paths:
        return []
    return [f"{folder}: left out {count_of(len(paths), noun)} {reason}, such as {paths[0].relative_to(folder)}."]
