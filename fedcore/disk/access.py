"""Who may use a new file: the owner of its folder, even if an administrator's command made it."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path, PureWindowsPath

_SYSTEM, _ADMINISTRATORS = "*S-1-5-18", "*S-1-5-32-544"


def hand_over(made: int | Path, folder: Path) -> None:
    """Gives what root has just made in a folder to that folder's owner, whose service could not open it otherwise.

    `made` must be new, or a link planted in the folder would have root give away some other file.
    """
    if sys.platform != "win32" and os.geteuid() == 0 and (owner := folder.stat()).st_uid != 0:
        # A share that maps root to another user refuses, and has chosen the owner itself.
        with suppress(PermissionError):
            os.chown(made, owner.st_uid, owner.st_gid, follow_symlinks=isinstance(made, int))


def keep_private(folder: Path) -> None:
    """Shuts other users out of a folder and all that is made in it. Raises OSError if that cannot be done."""
    folder.chmod(0o700)
    if sys.platform == "win32":
        # There chmod sets only the read-only flag, and a folder inherits its parent's readers.
        tools = PureWindowsPath(os.environ.get("SYSTEMROOT", r"C:\Windows"), "System32")
        user = _output(tools / "whoami.exe", "/user", "/fo", "csv", "/nh").strip().rpartition(",")[2].strip('"')
        grants = [f"{who}:(OI)(CI)F" for who in (f"*{user}", _SYSTEM, _ADMINISTRATORS)]
        _output(tools / "icacls.exe", str(folder.absolute()), "/inheritance:r", "/grant:r", *grants)


def _output(program: PureWindowsPath, *arguments: str) -> str:
    done = subprocess.run([str(program), *arguments], capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise OSError(0, "Windows could not make it private, which needs an NTFS drive")
    return done.stdout
