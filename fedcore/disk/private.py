"""Makes a new home's folder private. It starts programs on Windows, so trusted code must not import it."""

import os
import subprocess
import sys
from pathlib import Path, PureWindowsPath

from fedcore.api.errors import InputError

_SYSTEM, _ADMINISTRATORS = "*S-1-5-18", "*S-1-5-32-544"


def make_private(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _keep_private(folder)
    except OSError as error:
        raise InputError(f"{folder}: cannot make this folder ({error.strerror}).\nChoose another.") from None


def _keep_private(folder: Path) -> None:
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
