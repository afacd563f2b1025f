"""Gives freed memory back to the system."""

import ctypes
import sys

_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def release() -> None:
    """glibc keeps freed blocks of up to 32 MiB, so each stage's tensors would count towards the next one's peak."""
    if _trim:
        _trim(0)
