"""Validation every so many optimizer steps."""

from typing import Any

from lightning.pytorch import Callback
from typing_extensions import override

from lit_jit.train import loop_state


class ValidateEvery(Callback):
    """`val_check_interval` counts batches, which drift out of line with steps when an epoch ends on a short window."""

    def __init__(self, steps: int) -> None:
        self._steps = steps

    @override
    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._schedule(trainer, trainer.global_step > 0)  # a resumed loop asks once more about its last batch

    @override
    def on_train_batch_end(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        self._schedule(trainer, loop_state.at_step_boundary(trainer))

    def _schedule(self, trainer: Any, stepped: bool) -> None:
        trainer.val_check_batch = 1 if stepped and trainer.global_step % self._steps == 0 else 2**62
