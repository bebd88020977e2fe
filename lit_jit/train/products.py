"""A fine-tune that trains in fp32 on a CPU multiplies with the faster of torch's two libraries."""

from contextlib import ExitStack

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from typing_extensions import override

from lit_jit.formats import ONEDNN_KEY
from lit_jit.jit.callback import JitTransform
from lit_jit.kernels.matmul import ALL_TO_ONEDNN, FastMatmul, has_onednn, is_onednn_far_faster
from lit_jit.lightning_internals import callbacks_of


class FastProducts(Callback):
    """One choice serves all sizes, so that the clock's noise does not decide how a run rounds. A resume repeats it."""

    def __init__(self) -> None:
        self._uses_onednn: bool | None = None
        self._kernels = FastMatmul(ALL_TO_ONEDNN)
        self._kernels.may_measure = False
        self._batch = ExitStack()

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        is_tuned = any(each.is_tuned() for each in callbacks_of(trainer) if isinstance(each, JitTransform))
        if is_tuned or trainer.precision != "32-true" or pl_module.device.type != "cpu":
            self._uses_onednn = False
        elif self._uses_onednn is None:
            may_time = not torch.are_deterministic_algorithms_enabled()
            self._uses_onednn = trainer.strategy.broadcast(may_time and has_onednn() and is_onednn_far_faster())

    @override
    def on_train_batch_start(self, *args: object, **kwargs: object) -> None:
        self._batch.close()
        if self._uses_onednn and has_onednn():
            self._batch.enter_context(self._kernels.active())

    @override
    def on_train_batch_end(self, *args: object, **kwargs: object) -> None:
        self._batch.close()

    @override
    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict) -> None:
        if self._uses_onednn:
            checkpoint[ONEDNN_KEY] = True

    @override
    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict) -> None:
        self._uses_onednn = ONEDNN_KEY in checkpoint

    def _leave(self, *args: object, **kwargs: object) -> None:
        self._batch.close()
        self._kernels.remove()

    on_train_end = on_exception = _leave
