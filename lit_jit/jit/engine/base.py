"""What the callback asks of whatever runs its batches, and the engine that stands in where nothing can be compiled."""

import warnings

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from lit_jit.jit.config import JitConfig
from lit_jit.jit.errors import CompileError
from lit_jit.jit.report import JitReport, ModuleReport


class Engine:
    """`Compilation` runs the user's configs, `Tuner` chooses among plans, and `Uncompiled` stands in for both.

    A stage is one loop of training, validation, test or prediction. Each method does nothing unless it is overridden.
    """

    @property
    def runs_custom_ops(self) -> bool:
        """See `lit_jit.protocols.Compiler`."""
        return True

    @property
    def compile_seconds(self) -> float:
        """A count that grows by whatever a batch spends on compiling."""
        return 0.0

    @property
    def step_gain(self) -> float | None:
        """The speed of the training batch that has just run over eager's, if that is known."""
        return None

    @property
    def saved_seconds(self) -> float:
        """Of this fit, beyond what `step_gain` tells. It may be negative."""
        return 0.0

    def start_stage(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """It may come several times before the stage's first batch, and may raise `Unsupported`."""

    def start_batch(self, trainer: Trainer, pl_module: LightningModule, batch: object) -> None:
        """It may raise `Unsupported`."""

    def add_loss(self, loss: Tensor) -> None:
        """Before each backward pass."""

    def end_batch(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """It counts the batch in the report. For a batch that is None, Lightning calls it without `start_batch`."""

    def release(self) -> None:
        """Undoes `start_batch` for a batch that never reached its end."""

    def end_stage(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Before the report is shown. A validation inside `fit` has none."""

    def let_go(self) -> None:
        """The Trainer's call is over, so nothing of the engine may keep the model or its optimizers alive."""

    @property
    def has_begun(self) -> bool:
        """False while it only waits for a fit that is to come. There is nothing to report then."""
        return True

    def save(self, checkpoint: dict) -> None:
        """Adds what a resumed run needs in order to compute as this one does."""

    def load(self, checkpoint: dict, trainer: Trainer) -> None:
        """Takes that from a checkpoint, which may lack it."""


class Uncompiled(Engine):
    def __init__(self, configs: list[JitConfig], report: JitReport, reason: str | None) -> None:
        """There is no reason where the user has switched compiling off."""
        self._configs = configs
        self._report = report
        self._reason = reason

    def start_stage(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._reason is None:
            return
        if any(config.on_error == "raise" for config in self._configs):
            raise CompileError(f"Nothing can be compiled: {self._reason}.")
        self._report.modules = [ModuleReport(type(pl_module).__name__, "none", fallbacks=[self._reason])]
        self._report.plan = self._report.speedup = None
        self._report.trials = []
        warnings.warn(f"JitTransform: everything runs eagerly, because {self._reason}.", stacklevel=2)
        self._reason = None

    def end_batch(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._report.steps += trainer.training
