"""Lets the tuner choose among a model's attention kernels."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from lightning.pytorch import Trainer

from lit_jit.jit.errors import brief
from lit_jit.jit.tuning.options.base import Need, Option, RuntimeOption
from lit_jit.protocols import HasKernels
from lit_jit.tolerances import KERNEL, distance


class OtherKernel(RuntimeOption):
    def __init__(self, trainer: Trainer, kernel: str) -> None:
        super().__init__(trainer)
        self._model = trainer.lightning_module
        self._kernel = kernel
        self._checked = False

    @contextmanager
    def applied(self, batch: object) -> Iterator[None]:
        if not self._checked:
            self._checked = True
            self.fault = self._check(batch)
        with self._using(None if self.fault else self._kernel):
            yield

    @contextmanager
    def _using(self, kernel: str | None) -> Iterator[None]:
        if kernel is None:
            yield
            return
        self._model.trial_kernel = kernel  # type: ignore[assignment]
        try:
            yield
        finally:
            self._model.trial_kernel = None  # type: ignore[assignment]

    def _check(self, batch: object) -> str | None:
        model = self._model
        if not isinstance(model, HasKernels) or self._kernel not in model.other_kernels(batch):
            return "this model cannot use that kernel here"
        try:
            expected = model.rehearse_attention(batch)
            with self._using(self._kernel):
                actual = model.rehearse_attention(batch)
        except Exception as error:
            return f"it failed: {brief(error)}"
        pairs = zip(actual, expected, strict=True)
        agrees = all(distance(ours, theirs) <= KERNEL.rounded for ours, theirs in pairs)
        return None if agrees else "it is wrong: its attention differs from that of the model's own kernel"


def _option(name: str, order: int, kernel: str) -> Option:
    offered = Need(
        lambda run: isinstance(run.model, HasKernels) and kernel in run.model.other_kernels(run.batch),
        "the model does not offer that kernel here",
    )
    return Option(
        name,
        order,
        [offered],
        shortens=lambda shares: shares.other_products + shares.fusable,
        refines=True,
        runtime=partial(OtherKernel, kernel=kernel),
    )


FLEX = _option("flex attention", 70, "flex")
DENSE = _option("dense attention", 80, "sdpa")
