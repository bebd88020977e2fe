"""Keeps freed memory in the process, so that a step does not fault its activations in again."""

from lightning.pytorch import Trainer

from lit_jit.heap import can_keep_freed_memory, keep_freed_memory
from lit_jit.jit.tuning.options.base import CPU, Need, Option, RuntimeOption


def _keep_heap(trainer: Trainer) -> RuntimeOption:
    keep_freed_memory()
    return RuntimeOption(trainer)


_GLIBC = Need(lambda run: can_keep_freed_memory(), "the C library is not glibc")
HEAP = Option("heap kept", 10, (CPU, _GLIBC), runtime=_keep_heap, is_permanent=True)
