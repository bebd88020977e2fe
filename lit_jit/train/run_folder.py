"""Chooses the run folder and fills it. This is a callback, so that it runs inside the ranks under every launcher."""

import json
import secrets
import time
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback
from typing_extensions import override

from lit_jit.jit.callback import JitTransform
from lit_jit.jit.report import JitReport
from lit_jit.lm.causal_lm import CausalLM
from lit_jit.lm.export import export
from lit_jit.train import loop_state
from lit_jit.train.checkpoint_files import saved_in
from lit_jit.train.checkpoints import Checkpoints
from lit_jit.train.errors import RunError
from lit_jit.train.files import atomic, read_json, write_json
from lit_jit.train.metrics_file import MetricsFile, plot_curves
from lit_jit.train.monitor import Monitor

# The recipe's name and flat settings, while the command line runs one.
recipe_config: ContextVar[dict[str, Any] | None] = ContextVar("recipe_config", default=None)

_EMPTY_SUMMARY: dict[str, Any] = {"steps": 0, "examples": 0, "train_seconds": 0.0}
_EMPTY_SUMMARY |= dict.fromkeys(("examples_per_second", "before", "after"))
_CONTENTS = ("summary.json", "config.json", "metrics.csv", "checkpoints", "model", "adapter", "predictions.jsonl")


def choose_folder(log: str | Path | None, resume: Any) -> Path:
    if log is None:
        if resume is True:
            raise RunError("Resuming needs the run's folder. Give --out, or log= to finetune.")
        return Path("runs", f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{secrets.token_hex(2)}").absolute()
    folder = Path(log).expanduser().absolute()
    if folder.exists() and not folder.is_dir():
        raise RunError(f"{folder} is a file. Give a folder for the run.")
    if not (held := [name for name in _CONTENTS if (folder / name).exists()]):
        return folder
    if not resume or (resume is not True and not Path(resume).resolve().is_relative_to(folder.resolve())):
        raise RunError(
            f"{folder} holds a run already ({held[0]}). Go on with --resume (resume=True), or use a new folder."
        )
    if (folder / "model").exists() and resume is True and not saved_in(folder / "checkpoints"):
        raise RunError(f"{folder} holds a model but no checkpoint to resume from. Use a new folder.")
    return folder


class RunFolder(Callback):
    """`stage` tells it which of finetune's Trainer calls is under way: "before", "fit" or "after"."""

    def __init__(self, folder: Path, settings: dict[str, Any], resumed_steps: int | None) -> None:
        self.folder, self.stage, self.scored_before = folder, "", False
        self.export_after, self.last_stage = "fit", "after"
        self._config = recipe_config.get() or {"recipe": None, "settings": settings}
        self._resumed_steps = resumed_steps

    @override
    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self.folder = trainer.strategy.broadcast(self.folder)  # each process made up a name of its own
        for logger in trainer.loggers:
            if isinstance(logger, MetricsFile):
                logger.folder = self.folder
        for callback in trainer.callbacks:
            if isinstance(callback, Checkpoints):
                callback._folder = self.folder / "checkpoints"

    @override
    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if self.stage == "before":
            self._open(trainer)
        elif self.stage == "after" and trainer.is_global_zero and (path := self.folder / "summary.json").exists():
            # Or a process that did not do the training would log these scores over an earlier step's.
            loop_state.set_logger_step(trainer, read_json(path)["steps"])

    @override
    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        """By now everything that could refuse the resume has run, so the folder may be changed."""
        if not self.scored_before:
            self._open(trainer)

    @override
    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        totals = _only(trainer, Monitor).totals(trainer)
        steady = (totals["steady_examples"], totals["steady_seconds"])
        examples, seconds = steady if totals["steady_seconds"] else (totals["examples"], totals["seconds"])
        figures = {
            "steps": trainer.global_step,
            "examples": round(totals["examples"]),
            "train_seconds": totals["seconds"],
            "examples_per_second": examples / seconds if seconds else None,
        }
        if checkpoints := _only(trainer, Checkpoints):
            figures["best_checkpoint"] = Path(checkpoints.best_model_path).name or None
        self._update(trainer, figures)

    @override
    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self.stage not in ("before", "after"):
            return
        scores: dict[str, Any] = {
            name: float(value) for name, value in trainer.callback_metrics.items() if value.numel() == 1
        }
        if isinstance(pl_module, CausalLM):
            scores, predictions = dict(pl_module._results[0]), pl_module._results[1]
            scores["val_loss"] = scores.pop("loss", None)
            if predictions and self.stage == self.last_stage and trainer.is_global_zero:
                with atomic(self.folder / "predictions.jsonl") as file:
                    file.writelines(json.dumps(line).encode() + b"\n" for line in predictions)
        self._update(trainer, {self.stage: scores})

    @override
    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self.stage == self.export_after and isinstance(pl_module, CausalLM):
            vocabulary = getattr(trainer.datamodule, "_vocabulary_in_use", None)
            tokenizer = vocabulary.tokenizer if vocabulary else pl_module.tokenizer
            export(pl_module.model, tokenizer, self.folder, writer=trainer.is_global_zero)
        if self.stage != "before" and trainer.is_global_zero:  # again after scoring, which adds its points
            plot_curves(self.folder)
        trainer.strategy.barrier()  # so that the folder is complete on whichever rank reads it next

    def _open(self, trainer: Any) -> None:
        for logger in trainer.loggers:
            if isinstance(logger, MetricsFile):
                logger.keep_before(self._resumed_steps or 0)
        if trainer.is_global_zero:
            data = trainer.datamodule
            resolved = data._settings() if getattr(data, "_tables", {}).get("train") else {}
            write_json(self.folder / "config.json", self._config | {"resolved": resolved})
        self._update(trainer, _EMPTY_SUMMARY if self._resumed_steps is None else {"after": None})

    def _update(self, trainer: Any, values: dict[str, Any]) -> None:
        if not trainer.is_global_zero:
            return
        path = self.folder / "summary.json"
        summary = _EMPTY_SUMMARY | (read_json(path) if path.exists() else {}) | values
        transform = _only(trainer, JitTransform)
        report = (transform.report if transform else JitReport()).to_dict()
        # A spawned process, or a resumed run with nothing left to do, has seen less than the report on file.
        has_trained = "steps" in values and report["steps"]
        if "jit" not in summary or has_trained or _seen(report) >= _seen(summary["jit"]):
            summary["jit"] = report
        write_json(path, summary)


def _seen(report: dict[str, Any]) -> tuple[int, int]:
    return report.get("steps", 0), report["graphs"]


def _only(trainer: Any, kind: type) -> Any:
    return next((callback for callback in reversed(trainer.callbacks) if isinstance(callback, kind)), None)
