"""Keeps freed memory in the process, so that a step does not fault its activations in again."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from lightning.pytorch import Trainer

from lit_jit.heap import (
    can_keep_freed_memory,
    keep_freed_memory,
    keeps_freed_memory,
    stop_keeping_freed_memory,
    watch_heap,
)
from lit_jit.jit.tuning.options.base import CPU, Need, Option, RuntimeOption


class KeptHeap(RuntimeOption):
    """It lasts from one batch to the next. A heap that a recipe keeps for its whole process is left to the recipe."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer)
        self._is_ours = not keeps_freed_memory()

    @contextmanager
    def applied(self, batch: object) -> Iterator[None]:
        if self._is_ours:
            keep_freed_memory()
        yield

    def watch(self, is_batch_over: bool) -> None:
        was_kept = keeps_freed_memory()
        if self._is_ours:
            watch_heap(is_batch_over)
        if was_kept and not keeps_freed_memory():
            self.fault = "the heap kept growing, as it does when each step leaves a small tensor behind"

    def leave(self) -> None:
        if self._is_ours:
            stop_keeping_freed_memory()


def _is_set_by_the_user() -> bool:
    names = ("MALLOC_MMAP_MAX_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_")
    return any(name in os.environ for name in names) or "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "")


_NEEDS = (
    CPU,
    Need(lambda run: can_keep_freed_memory(), "the C library is not glibc"),
    Need(lambda run: not keeps_freed_memory(), "the process keeps its heap already"),
    Need(lambda run: not _is_set_by_the_user(), "the environment sets glibc's limits"),
)
# Page faults hide inside all operators.
HEAP = Option(
    "heap kept", 10, _NEEDS, shortens=lambda shares: 1.0, runtime=KeptHeap, check_steps=0, is_process_wide=True
)
