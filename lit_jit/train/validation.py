"""Validation every so many optimizer steps."""

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.types import STEP_OUTPUT
from typing_extensions import override

from lit_jit.lightning_internals import at_step_boundary

_NEVER = 2**62


class ValidateEvery(Callback):
    """`val_check_interval` counts batches, which drift out of line with steps when an epoch ends on a short window."""

    def __init__(self, steps: int) -> None:
        self._steps = steps

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._schedule(trainer, trainer.global_step > 0)  # a resumed loop asks once more about its last batch

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: STEP_OUTPUT, batch: object, batch_idx: int
    ) -> None:
        self._schedule(trainer, at_step_boundary(trainer))

    def _schedule(self, trainer: Trainer, stepped: bool) -> None:
        is_due = stepped and trainer.global_step % self._steps == 0
        trainer.val_check_batch = 1 if is_due else _NEVER
