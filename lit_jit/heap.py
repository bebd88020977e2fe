"""Keeps freed memory in the process. glibc hands large blocks back, so each step faults its activations in again."""

import ctypes
import mmap
import platform
from functools import cache
from pathlib import Path

_MB = 2**20
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3
_MOST_MAPPINGS = -4
_KEPT = {_MOST_MAPPINGS: 0, _TRIM_THRESHOLD: 2**31 - 1}
# glibc has no way back to its self-adjusting limits. These are where they end up in a process that trains.
_USUAL = {_MOST_MAPPINGS: 65536, _MMAP_THRESHOLD: 32 * _MB, _TRIM_THRESHOLD: 64 * _MB}
_SPARE = 32 * _MB
_SPARE_SHARE = 0.15  # of what a step takes
_MOST_GROWTH = 2  # of the heap's addresses, as a multiple of the memory that the process needs


class _Watch:
    """Bounds a kept heap. A small tensor that outlives its step splits a freed activation, which is then useless.

    The pages of such holes are handed back whenever the process has outgrown its need. The end of the next step shows
    the need anew.
    """

    def __init__(self) -> None:
        self.is_kept = False
        self._start = _heap_end()
        self._need = 0
        self._most: int | None = None
        self._spare = _SPARE
        self._trimmed_to: int | None = _resident()

    def look(self, is_step_over: bool) -> None:
        resident = _resident()
        if self._trimmed_to is not None and is_step_over:
            # The second largest so far, since one step may be unusual.
            self._need = max(self._need, min(resident, self._most or resident))
            self._most = max(self._most or 0, resident)
            self._spare = max(self._spare, _SPARE + int(_SPARE_SHARE * (resident - self._trimmed_to)))
            self._trimmed_to = None
        elif self._trimmed_to is None and resident > self._need + self._spare:
            if self.is_kept and _heap_end() - self._start > _MOST_GROWTH * self._need:
                stop_keeping_freed_memory()
            release_freed_memory()
            self._trimmed_to = _resident()


_watch: _Watch | None = None


@cache
def can_keep_freed_memory() -> bool:
    return platform.libc_ver()[0] == "glibc" and Path("/proc/self/statm").exists()


def keeps_freed_memory() -> bool:
    return _watch is not None and _watch.is_kept


def keep_freed_memory() -> None:
    """For the whole process. Call `watch_heap` before each backward pass and after each step."""
    global _watch
    if can_keep_freed_memory() and not keeps_freed_memory():
        _set(_KEPT)
        release_freed_memory()  # or the holes of earlier steps would count as needed
        _watch = _Watch()
        _watch.is_kept = True


def stop_keeping_freed_memory() -> None:
    if _watch is not None and _watch.is_kept:
        _watch.is_kept = False
        _set(_USUAL)
        release_freed_memory()


def watch_heap(is_step_over: bool) -> None:
    """It stops keeping a heap that does not stop growing. It goes on afterwards, since the holes are still in use."""
    if _watch is not None:
        _watch.look(is_step_over)


def release_freed_memory() -> None:
    """Between phases whose blocks have other sizes, so that one's leftovers do not add to the next one's peak."""
    if can_keep_freed_memory():
        _libc().malloc_trim(0)


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None)
    libc.sbrk.argtypes = [ctypes.c_ssize_t]
    libc.sbrk.restype = ctypes.c_size_t
    return libc


def _set(options: dict[int, int]) -> None:
    for option, value in options.items():
        _libc().mallopt(option, value)


def _heap_end() -> int:
    return _libc().sbrk(0)


def _resident() -> int:
    with open("/proc/self/statm", "rb", buffering=0) as figures:
        return int(figures.read().split()[1]) * mmap.PAGESIZE
