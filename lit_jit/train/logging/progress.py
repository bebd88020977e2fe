"""A recipe's progress: a bar on a terminal, and plain lines anywhere else."""

import math
import shutil
import sys
import time

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar, TQDMProgressBar
from lightning.pytorch.callbacks.progress.tqdm_progress import Tqdm
from lightning.pytorch.utilities.types import STEP_OUTPUT
from typing_extensions import override

_WIDEST = 100  # columns
_SHOWN = ("loss", "val_loss", "ex/s", "GB")  # metrics.csv has the rest
_SECONDS_BETWEEN_LINES = 30


def progress_kind() -> type[ProgressBar]:
    return NarrowBar if sys.stdout.isatty() else PlainLines


def _shown(trainer: Trainer) -> dict[str, str]:
    metrics = trainer.progress_bar_metrics
    return {name: f"{float(metrics[name]):.3g}" for name in _SHOWN if name in metrics}


class NarrowBar(TQDMProgressBar):
    BAR_FORMAT = "{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}<{remaining}{postfix}]"

    @override
    def get_metrics(self, trainer: Trainer, pl_module: LightningModule) -> dict:
        return _shown(trainer)

    @override
    def init_train_tqdm(self) -> Tqdm:
        return self._bar(self.train_description, position=0, leave=True)

    @override
    def init_validation_tqdm(self) -> Tqdm:
        return self._bar(self.validation_description, position=int(self.trainer.state.fn == "fit"), leave=False)

    def _bar(self, description: str, position: int, leave: bool) -> Tqdm:
        return Tqdm(
            desc=description,
            position=position,
            leave=leave,
            disable=self.is_disabled,
            ncols=min(shutil.get_terminal_size().columns, _WIDEST),
            file=sys.stdout,
            smoothing=0,
            bar_format=self.BAR_FORMAT,
        )


class PlainLines(ProgressBar):
    """For the first step, the last, each validation in training, and every half minute."""

    def __init__(self) -> None:
        super().__init__()
        self._is_enabled = True
        self._started_at = 0.0
        self._printed_at = 0.0
        self._printed_step: int | None = None

    @override
    def disable(self) -> None:
        self._is_enabled = False

    @override
    def enable(self) -> None:
        self._is_enabled = True

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._started_at = time.monotonic()
        self._printed_at = -math.inf

    @override
    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: STEP_OUTPUT, batch: object, batch_idx: int
    ) -> None:
        if trainer.global_step and self._is_due():
            self._print_step(trainer)

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step != self._printed_step:
            self._print_step(trainer)

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._printed_at = time.monotonic()

    @override
    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: STEP_OUTPUT,
        batch: object,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._is_due():
            self._print(f"Validation: {batch_idx + 1} of {self.total_val_batches} batches")

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._print_step(trainer)

    def _is_due(self) -> bool:
        return time.monotonic() - self._printed_at >= _SECONDS_BETWEEN_LINES

    def _print_step(self, trainer: Trainer) -> None:
        total = trainer.estimated_stepping_batches
        of_total = f" of {total}" if 0 < total < math.inf else ""
        metrics = "".join(f", {name}={value}" for name, value in _shown(trainer).items())
        self._print(f"Step {trainer.global_step}{of_total}: {time.monotonic() - self._started_at:.0f} s{metrics}")
        self._printed_step = trainer.global_step

    def _print(self, line: str) -> None:
        self._printed_at = time.monotonic()
        if self._is_enabled:
            self.print(line, flush=True)
