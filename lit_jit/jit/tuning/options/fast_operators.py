"""The stand-ins of `lit_jit.kernels` that need no timing of their own."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

from lightning.pytorch import Trainer

from lit_jit.jit.tuning.options.base import CPU, Option, RuntimeOption
from lit_jit.kernels.override import Override
from lit_jit.kernels.pooling import fast_pooling
from lit_jit.kernels.rows import fast_rows


class Overriding(RuntimeOption):
    def __init__(self, build: Callable[[], Override], trainer: Trainer) -> None:
        super().__init__(trainer)
        self._kernels = build()

    def applied(self, batch: object) -> AbstractContextManager[object]:
        return self._kernels.active()

    def leave(self) -> None:
        self._kernels.remove()


_option = partial(Option, needs=[CPU], in_evaluation=True, check_steps=0)
FAST_INDEXING = _option(
    "fast indexing", 26, shortens=lambda shares: 0.7 * shares.indexing, runtime=partial(Overriding, fast_rows)
)
FAST_POOLING = _option(
    "fast pooling", 27, shortens=lambda shares: 0.6 * shares.pooling, runtime=partial(Overriding, fast_pooling)
)
