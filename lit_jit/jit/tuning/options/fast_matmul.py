"""`fast matmul`: see `lit_jit.kernels.matmul`."""

from collections.abc import Iterator
from contextlib import contextmanager

from lightning.pytorch import Trainer

from lit_jit.jit.tuning.options.base import CPU, Need, Option, RuntimeOption
from lit_jit.kernels.matmul import FastMatmul, has_onednn

_ONEDNN = Need(lambda run: has_onednn(), "this torch has no oneDNN, or it is switched off")


class ChosenMatmul(RuntimeOption):
    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer)
        self._kernels: FastMatmul | None = None

    @contextmanager
    def applied(self, batch: object) -> Iterator[None]:
        if not has_onednn() or not (self.may_measure or any(self.choices.values())):
            self.leave()
            yield
            return
        if self._kernels is None or self._kernels.choices is not self.choices:
            self.leave()
            self._kernels = FastMatmul(self.choices)
        self._kernels.may_measure = self.may_measure
        with self._kernels.active():
            yield

    def why_useless(self) -> str | None:
        return None if any(self.choices.values()) else "torch's own library is as fast for these sizes"

    def leave(self) -> None:
        if self._kernels:
            self._kernels.remove()


FAST_MATMUL = Option(
    "fast matmul",
    25,
    (CPU, _ONEDNN),
    shortens=lambda shares: shares.matmul / 2,
    runtime=ChosenMatmul,
    in_evaluation=True,
    makes_choices=True,
    check_steps=2,
)
