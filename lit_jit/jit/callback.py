"""The callback that users add to their Trainer."""

from lit_jit.jit import namespaces  # isort: skip  # before Lightning, to see which of its packages the user imported

import dataclasses
import weakref
from collections.abc import Sequence
from contextlib import ExitStack, suppress

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.rank_zero import rank_zero_info, rank_zero_warn
from torch import Tensor
from typing_extensions import override

from lit_jit.jit import step
from lit_jit.jit.backends import check_backend
from lit_jit.jit.backends.inductor import check_accumulation, uses_cuda_graphs
from lit_jit.jit.config import JitConfig, backend_name, unused_options
from lit_jit.jit.errors import JitConfigError
from lit_jit.jit.lengths import varying_length
from lit_jit.jit.report import JitReport, headline, totals
from lit_jit.jit.selection import Selection
from lit_jit.jit.survey import Survey
from lit_jit.jit.tracker import Tracker
from lit_jit.jit.widen import Widening

_WIDENING_KEY = "lit_jit_widening"


class JitTransform(namespaces.Callback):
    """Compiles a LightningModule's training in place, and keeps a `report` of what really compiled.

    Args:
        config: One `JitConfig`, or a list of them for different parts. `None` means `JitConfig()`.
        log: Whether the report's totals go to the Trainer's loggers, as `jit/*`.
    """

    def __init__(self, config: JitConfig | list[JitConfig] | None = None, *, log: bool = True) -> None:
        given = JitConfig() if config is None else config
        configs = list(given) if isinstance(given, Sequence) else [given]
        for item in configs:
            if not isinstance(item, JitConfig):
                raise JitConfigError(f"JitTransform got {config!r}. Give it a JitConfig, or a list of them.")
        self.config = given
        self.report = JitReport()
        self._logs = log  # Lightning sets `log` on every callback
        self._configs = [item for item in configs if backend_name(item)]
        for item in self._configs:
            check_backend(item)
            if unused := unused_options(item):
                rank_zero_warn(f"JitTransform: the {backend_name(item)} backend ignores {' and '.join(unused)}.")
        self._forget()

    def _forget(self) -> None:
        self._owner: weakref.ref[LightningModule] | None = None
        self._tracker = Tracker(self.report)
        self._selection = Selection(self._configs, self._tracker)
        self._survey = Survey(self._selection, self._tracker)
        self._intercepted = ExitStack()
        self._calls_before: dict[int, int] = {}
        self._runs_before = 0
        self._shown = ""
        self._settled = False
        self._introduced = False
        self._announced = False
        self._announced_training = False
        self._replaced = False
        self._cuda_graphs = False

    @property
    def _runs_custom_ops(self) -> bool:
        """Read by models that have both a custom operator and a portable form of it."""
        return all(backend_name(config) == "torch" for config in self._configs)

    def __getstate__(self) -> dict[str, object]:
        return {name: vars(self)[name] for name in ("config", "report", "_configs", "_logs")}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update({"_logs": True} | state)
        self._forget()

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for config in self._configs:
            check_accumulation(config, trainer.accumulate_grad_batches, pl_module.device)
        with suppress(JitConfigError):  # another callback may yet add the modules; the next hook insists
            self._install(trainer, pl_module)

    @override
    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict) -> None:
        if self._selection.widens and not self._replaced:
            checkpoint[_WIDENING_KEY] = dataclasses.asdict(self._selection.widening)

    @override
    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict) -> None:
        if _WIDENING_KEY in checkpoint:
            self._adopt(trainer, pl_module)
            self._selection.widening = Widening(**checkpoint[_WIDENING_KEY])

    @override
    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        if self._tracker.meter is not None:
            self._tracker.meter.add_loss(loss)

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._release()

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._selection.let_go()

    def _on_stage_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._install(trainer, pl_module)
        self._settled = False

    def _on_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: object, *args: object, **kwargs: object
    ) -> None:
        self._release()
        first = not self._settled
        if first:  # once more, now that every callback has had its turn to add adapters
            self._install(trainer, pl_module)
            self._settled = True
            self._introduce(trainer)
        if not self._configs or self._replaced:
            return
        # Only a stage's first batch is read, since that waits for a GPU. CUDA graphs need fixed shapes.
        length = varying_length(batch) if first and not self._cuda_graphs else None
        for group in self._selection.groups:
            group.varying_length = length
        if self._cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        self._calls_before = {id(module): sum(module.calls.values()) for module in self.report.modules}
        self._runs_before = self._tracker.graph_runs
        self._tracker.waiting = []
        if trainer.training:
            self._survey.start_step(pl_module, trainer.global_step)
        name = _step_name(trainer)
        if name in self._selection.steps or self._tracker.meter is not None:
            self._intercepted = step.intercept(trainer, name, self._selection.steps.get(name), self._tracker)

    def _on_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: object, **kwargs: object) -> None:
        self._intercepted.close()
        self._tracker.end_batch()
        if trainer.training:
            self.report.steps += 1
        if not self._configs or self._replaced:
            return
        for module in self.report.modules:
            if module.verify and "eager_seconds" in module.verify and "calls_per_step" not in module.verify:
                calls = sum(module.calls.values()) - self._calls_before.get(id(module), 0)
                module.verify["calls_per_step"] = calls * trainer.accumulate_grad_batches
        if trainer.training:
            self.report.compiled_steps += self._tracker.graph_runs != self._runs_before
            if self._survey.end_step(pl_module):
                self._install(trainer, pl_module)
                return
        # Only training has a coverage, so it gets its line even after that of an earlier `validate`.
        is_due = not self._announced_training if trainer.training else not self._announced and trainer.state.fn != "fit"
        if is_due:
            self._announced = True
            self._announced_training |= trainer.training
            rank_zero_info(headline(self.report))

    def _on_stage_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._release()
        if not self._configs or (trainer.state.fn == "fit" and not trainer.training):
            return
        if (table := str(self.report)) != self._shown:
            self._shown = table
            rank_zero_info(f"\n{table}")  # a progress bar may hold the line
        for logger in trainer.loggers if self._logs else ():
            logger.log_metrics({f"jit/{k}": float(v) for k, v in totals(self.report).items()}, trainer.global_step)
        if not self._replaced:
            self._survey.warn_at_end(pl_module)

    on_train_start = on_validation_start = on_test_start = on_predict_start = _on_stage_start
    on_train_batch_start = on_validation_batch_start = on_test_batch_start = on_predict_batch_start = _on_batch_start
    on_train_batch_end = on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _on_batch_end
    on_train_end = on_validation_end = on_test_end = on_predict_end = _on_stage_end

    def _release(self) -> None:
        """For a batch that never reached its end."""
        self._intercepted.close()
        self._tracker.end_batch()
        self._tracker.meter = None

    def _adopt(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._owner is None or self._owner() is not pl_module:
            self.report = JitReport()
            self._forget()
            self._owner = weakref.ref(pl_module)
            self._tracker.rank = trainer.global_rank
            namespaces.follow(trainer)

    def _install(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._adopt(trainer, pl_module)
        transforms = [callback for callback in trainer.callbacks if isinstance(callback, JitTransform)]  # type: ignore[attr-defined]
        self._replaced = bool(transforms) and transforms[-1] is not self
        if self._replaced:
            self.report.notes = ["Replaced by a later JitTransform in the same Trainer."]
            return
        self._selection.refresh(trainer, pl_module)
        self._cuda_graphs = pl_module.device.type == "cuda" and any(map(uses_cuda_graphs, self._configs))

    def _introduce(self, trainer: Trainer) -> None:
        labels = [_step_name(trainer)] if self._selection.steps else [m.label for m in self.report.modules[:3]]
        if labels and not self._introduced:
            self._introduced = True
            rank_zero_info(f"JitTransform: compiling {'; '.join(labels)}. The first steps wait for the compiler.")


def _step_name(trainer: Trainer) -> str:
    if trainer.training:
        return "training_step"
    if trainer.testing:
        return "test_step"
    return "predict_step" if trainer.predicting else "validation_step"
