"""Lists the files under a folder."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from fedcore.api import InputError

_CLUTTER = frozenset({"thumbs.db", "desktop.ini", "__macosx", "@eadir"})


def printable(name: str) -> str:
    """A file's name as text, even if its bytes are in another encoding than the system's."""
    return unicodedata.normalize("NFC", name.encode(errors="replace").decode())


def files_in(folder: Path, lenient: bool = False) -> tuple[list[Path], list[Path]]:
    """The files at any depth, in an order that no file system changes, and the paths that were skipped.

    `lenient` skips a subfolder that cannot be listed, and a link that loops or repeats, and judges each by its own
    path alone. Otherwise such a folder is refused.
    """
    skipped: list[Path] = []
    files = _walk_leniently(folder, skipped) if lenient else _walk(folder)
    return sorted(files, key=lambda file: (list(map(printable, file.parts)), file)), sorted(skipped)


def _walk(folder: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise _unlistable(error) from error

    seen: dict[str, str] = {}
    for root, subfolders, files in os.walk(folder, onerror=refuse, followlinks=True):
        if (first := seen.setdefault(os.path.realpath(root), root)) != root:
            raise InputError(f"{root}: is the same folder as {first}, so its images would repeat.\nRemove the link.")
        subfolders[:] = sorted(filter(_is_wanted, subfolders))
        yield from (Path(root, name) for name in filter(_is_wanted, files))


def _walk_leniently(folder: Path, skipped: list[Path]) -> Iterator[Path]:
    pending: list[tuple[Path, tuple[Path, ...]]] = [(folder, ())]
    while pending:
        here, above = pending.pop()
        try:
            paths = [path for path in here.iterdir() if _is_wanted(path.name)]
        except OSError as error:
            if here == folder:
                raise _unlistable(error) from error
            skipped.append(here)
            continue
        above += (_real(here),)
        for path in paths:
            # Unlike those of `Path`, these tests never raise.
            if os.path.islink(path) and _repeats(_real(path), above):  # noqa: PTH114
                skipped.append(path)
            elif os.path.isdir(path):  # noqa: PTH112
                pending.append((path, above))
            else:
                yield path


def _repeats(target: Path, above: tuple[Path, ...]) -> bool:
    """Whether a link leads back to a folder above it, or to something that is listed under its own name."""
    return any(
        each.is_relative_to(target)
        or (target.is_relative_to(each) and all(map(_is_wanted, target.relative_to(each).parts)))
        for each in above
    )


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _is_wanted(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _CLUTTER


def _unlistable(error: OSError) -> InputError:
    return InputError(f"{error.filename}: cannot be listed: {error.strerror}.\nCheck the path and its permissions.")
