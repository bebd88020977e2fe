"""Keeps freed memory in the process. glibc hands large blocks back, so each step faults its activations in again."""

import ctypes
import platform

_TRIM_THRESHOLD = -1
_MOST_MAPPINGS = -4


def can_keep_freed_memory() -> bool:
    return platform.libc_ver()[0] == "glibc"


def keep_freed_memory() -> None:
    """For the whole process, and for good: glibc has no way back to its self-adjusting defaults."""
    if can_keep_freed_memory():
        libc = ctypes.CDLL(None)
        libc.mallopt(_MOST_MAPPINGS, 0)
        libc.mallopt(_TRIM_THRESHOLD, 2**31 - 1)


def release_freed_memory() -> None:
    """Between phases whose blocks have other sizes, so that one's leftovers do not add to the next one's peak."""
    if can_keep_freed_memory():
        ctypes.CDLL(None).malloc_trim(0)
