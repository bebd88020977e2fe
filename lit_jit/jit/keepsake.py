"""Carries a tuned callback's choice to its copies, to a reloaded model, and back from a spawned process."""

import json
import mmap
from contextlib import suppress
from multiprocessing.context import get_spawning_popen

import torch
from torch import Tensor

_SIZE = 1024


class Keepsake:
    """A few plain values. A forked or spawned process shares their memory, and any other copy gets its own."""

    def __init__(self, state: dict | Tensor | None = None) -> None:
        """Takes the `state()` of another."""
        if isinstance(state, Tensor):
            self._memory = state
            return
        with torch.inference_mode(False):  # a forked process shares an anonymous mapping
            self._memory = torch.frombuffer(mmap.mmap(-1, _SIZE), dtype=torch.uint8)
        self.write(state)

    def write(self, values: object) -> None:
        self._memory.copy_(torch.frombuffer(bytearray(json.dumps(values).encode().ljust(_SIZE)), dtype=torch.uint8))

    def read(self) -> dict:
        with suppress(ValueError):  # another process is writing
            return json.loads(bytes(self._memory.tolist())) or {}
        return {}

    def state(self) -> dict | Tensor:
        """To pickle."""
        if get_spawning_popen() is not None:
            with suppress(RuntimeError):  # with no shared memory, a spawned fit keeps its choice to itself
                self._memory = self._memory if self._memory.is_shared() else self._memory.clone().share_memory_()
                return self._memory
        return self.read()
