"""Takes an engine's place where nothing can be compiled, and says so."""

import warnings

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from lit_jit.jit.config import JitConfig
from lit_jit.jit.errors import CompileError
from lit_jit.jit.report import JitReport, ModuleReport


class Uncompiled:
    runs_custom_ops = True

    def __init__(self, configs: list[JitConfig], report: JitReport, reason: str | None) -> None:
        """There is no reason where the user has switched compiling off."""
        self._configs = configs
        self._report = report
        self._reason = reason

    def start_stage(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._reason is None or self._report.modules:
            return
        fix = "Upgrade lit_jit, or install a version of torch that its README names."
        if any(config.on_error == "raise" for config in self._configs):
            raise CompileError(f"Nothing can be compiled: {self._reason}. {fix}")
        self._report.modules.append(ModuleReport(type(pl_module).__name__, "none", fallbacks=[self._reason]))
        warnings.warn(f"JitTransform: everything runs eagerly, because {self._reason}. {fix}", stacklevel=2)

    def end_batch(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._report.steps += trainer.training

    def start_batch(self, trainer: Trainer, pl_module: LightningModule, batch: object) -> None:
        pass

    def add_loss(self, loss: Tensor) -> None:
        pass

    def release(self) -> None:
        pass

    def end_stage(self, trainer: Trainer, pl_module: LightningModule) -> None:
        pass

    def let_go(self) -> None:
        pass

    def save(self, checkpoint: dict) -> None:
        pass

    def load(self, checkpoint: dict, trainer: Trainer) -> None:
        pass
