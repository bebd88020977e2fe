"""Fills the run folder. This is a callback, so that it runs inside the ranks under every launcher."""

import math
from pathlib import Path
from typing import TypeVar

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.rank_zero import rank_zero_info
from typing_extensions import override

from lit_jit.data.prepared import prepared_data_of
from lit_jit.data.sft_datamodule import SFTDataModule
from lit_jit.jit.callback import JitTransform
from lit_jit.jit.report import JitReport
from lit_jit.lightning_internals import callbacks_of, datamodule_of, set_logger_step
from lit_jit.lm.causal_lm import CausalLM
from lit_jit.lm.export import DTYPES, ExportSettings, Extras, export
from lit_jit.lm.quantize import is_quantized
from lit_jit.lm.sharding import is_sharded
from lit_jit.train import memory
from lit_jit.train.checkpointing.callback import Checkpoints
from lit_jit.train.logging.curves import plot_curves
from lit_jit.train.logging.metrics_file import MetricsFile
from lit_jit.train.logging.monitor import Monitor
from lit_jit.train.run import Run, Stage

Kind = TypeVar("Kind")
_SAMPLE_ANSWERS = 8  # in a recipe's predictions.jsonl, where no metric asks for all


class Recorder(Callback):
    def __init__(self, run: Run, monitor: Monitor, metrics_file: MetricsFile | None) -> None:
        self._run = run
        self._monitor = monitor
        self._metrics_file = metrics_file

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        run = self._run
        run.folder = trainer.strategy.broadcast(run.folder)  # each process made up a name of its own
        if self._metrics_file:
            self._metrics_file.folder = run.folder
        for callback in callbacks_of(trainer):
            if isinstance(callback, Checkpoints):
                callback.join_run(run.checkpoint_folder, self._monitor, self._metrics_file)

    @override
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if isinstance(pl_module, CausalLM) and self._run.stage is not Stage.FIT:
            shows_samples = self._run.is_in_last_stage and self._run.config["recipe"]
            pl_module.sample_answers = math.ceil(_SAMPLE_ANSWERS / trainer.world_size) if shows_samples else 0
        if self._run.stage is Stage.BEFORE:
            self._begin(trainer)
        elif self._run.stage is Stage.AFTER and trainer.is_global_zero and (summary := self._run.summary()):
            # Or a process that did not do the training would log these scores over an earlier step's.
            set_logger_step(trainer, summary["steps"])

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """By now everything that could refuse the resume has run, so the folder may be changed."""
        if self._run.is_in_first_stage:
            self._begin(trainer)
        data = datamodule_of(trainer)
        if isinstance(pl_module, CausalLM) and isinstance(data, SFTDataModule):
            resolved = data.resolved_settings()
            rank_zero_info(memory.describe(pl_module, trainer, resolved["seq_length"] * resolved["micro_batch_size"]))  # type: ignore[operator]

    @override
    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        totals = self._monitor.totals(trainer)
        figures: dict[str, object] = {
            "steps": trainer.global_step,
            "examples": round(totals.examples),
            "train_seconds": totals.seconds,
            "examples_per_second": totals.examples_per_second,
        }
        checkpoints = _last_callback(trainer, Checkpoints)
        if checkpoints:
            figures["best_checkpoint"] = Path(checkpoints.best_model_path).name or None
        if trainer.is_global_zero:
            self._run.update_summary(figures, _report(trainer))

    @override
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        run = self._run
        if isinstance(pl_module, CausalLM):
            pl_module.sample_answers = 0
        if run.stage is Stage.FIT or not trainer.is_global_zero:
            return
        if isinstance(pl_module, CausalLM) and pl_module.last_evaluation.predictions and run.is_in_last_stage:
            run.write_predictions(pl_module.last_evaluation.predictions)
        run.update_summary({str(run.stage): _scores(trainer, pl_module)}, _report(trainer))

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        run = self._run
        if run.stage is run.exports_after and isinstance(pl_module, CausalLM):
            self._export(trainer, pl_module)
        if run.stage is not Stage.BEFORE and trainer.is_global_zero:  # again after scoring, which adds its points
            plot_curves(run.folder)
        trainer.strategy.barrier()  # so that the folder is complete on whichever rank reads it next

    def _export(self, trainer: Trainer, module: CausalLM) -> None:
        model = module.model
        is_narrow = module.weight_types.trains_bf16 or is_quantized(model)
        name = self._run.export_dtype or ("bf16" if is_narrow else None)
        computes_narrow = is_sharded(model) and trainer.precision == "bf16-mixed"
        settings = ExportSettings(DTYPES[name] if name else None, computes_narrow)
        device = module.device
        module.to(trainer.strategy.root_device)  # Lightning has moved it to the host, where a forward pass is slow
        try:
            export(
                model,
                Extras(module.tokenizer, prepared_data_of(trainer)),
                self._run.folder,
                trainer.is_global_zero,
                settings,
            )
        finally:
            module.to(device)

    def _begin(self, trainer: Trainer) -> None:
        if not trainer.is_global_zero:
            return
        if self._metrics_file:
            self._metrics_file.keep_before(self._run.resumed_steps or 0)
        data = datamodule_of(trainer)
        prepared = prepared_data_of(trainer)
        resolved = data.resolved_settings() if isinstance(data, SFTDataModule) else {}
        self._run.begin(resolved, prepared.prompt_format if prepared else None, _report(trainer))


def _scores(trainer: Trainer, pl_module: LightningModule) -> dict[str, float | None]:
    if not isinstance(pl_module, CausalLM):
        return {name: float(value) for name, value in trainer.callback_metrics.items() if value.numel() == 1}
    scores: dict[str, float | None] = dict(pl_module.last_evaluation.scores)
    for name in ["loss", *(name for name in scores if name.startswith("loss/"))]:
        scores[f"val_{name}"] = scores.pop(name, None)
    return scores


def _report(trainer: Trainer) -> JitReport:
    transform = _last_callback(trainer, JitTransform)
    return transform.report if transform else JitReport()


def _last_callback(trainer: Trainer, kind: type[Kind]) -> Kind | None:
    """Looked up when it is needed, since the module's `configure_callbacks` may supply it."""
    return next((callback for callback in reversed(callbacks_of(trainer)) if isinstance(callback, kind)), None)
