"""Lets root's command work in another user's folder: what it makes is that user's, and it follows no link out."""

import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fedcore.api.errors import InputError


def other_owner(folder: Path) -> os.stat_result | None:
    """The folder's status, if this process is root and the folder is somebody else's."""
    return status if _is_root() and (status := folder.stat()).st_uid != 0 else None


def hand_over(path: Path, made: int | None = None) -> None:
    """Gives a new folder, or the new file that is open as `made`, to the owner of the folder that it lies in.

    It goes by descriptors, since that owner can swap any name for a link at any moment.
    """
    if not other_owner(path.parent):
        return
    # A share that maps root to another user refuses, and has chosen the owner itself.
    with suppress(PermissionError), _descriptor(path.parent, os.O_DIRECTORY) as folder:
        owner = os.fstat(folder)
        if made is None:
            with _descriptor(path.name, os.O_DIRECTORY | os.O_NOFOLLOW, folder) as child:
                os.fchown(child, owner.st_uid, owner.st_gid)
        elif os.path.samestat(os.fstat(made), os.stat(path.name, dir_fd=folder, follow_symlinks=False)):
            os.fchown(made, owner.st_uid, owner.st_gid)


def refuse_planted_links(path: Path) -> None:
    """Before root changes `path`. A link in another user's folder may lead only to what that user owns."""
    if not _is_root():
        return
    for part in (*reversed(path.absolute().parents), path.absolute()):
        try:
            status = part.lstat()
        except OSError:
            return
        is_link = stat.S_ISLNK(status.st_mode) or (stat.S_ISREG(status.st_mode) and status.st_nlink > 1)
        if not (is_link and (owner := other_owner(part.parent))):
            continue
        if not part.exists() or part.stat().st_uid != owner.st_uid:
            raise InputError(
                f"{part}: this links to something that is not the folder's owner's, so root does not write there.\n"
                "Remove the link, or run the command as the folder's owner."
            )


def _is_root() -> bool:
    return sys.platform != "win32" and os.geteuid() == 0


@contextmanager
def _descriptor(path: Path | str, flags: int, folder: int | None = None) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY | flags, dir_fd=folder)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
