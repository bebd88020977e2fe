"""When a run saves, and what it keeps."""

import math
import signal
import threading
import time
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.utilities.rank_zero import rank_zero_info
from typing_extensions import override

from lit_jit.train import loop_state
from lit_jit.train.checkpoint_files import checkpoint_name, saved_in
from lit_jit.train.errors import RunError
from lit_jit.train.metrics_file import MetricsFile
from lit_jit.train.monitor import Monitor


class Checkpoints(Checkpoint):
    """Saves to the run folder: on a schedule, at the end, on a new best score, and on SIGTERM or Ctrl-C.

    `finetune` adds one with these defaults. Unlike ModelCheckpoint, it saves only where a resume is exact: between
    optimizer steps, and after any validation that is due.

    Args:
        keep: How many of the newest to keep. The best is kept besides.
        monitor: The logged value that decides the best.
        export: `"last"` or `"best"`: the weights that the run ends on, scores and exports.
    """

    def __init__(
        self,
        *,
        every_n_steps: int | None = None,
        every_n_epochs: int | None = 1,
        every_n_minutes: float | None = 30,
        keep: int = 2,
        monitor: str = "val_loss",
        mode: str = "min",
        export: str = "last",
    ) -> None:
        if keep < 1 or min(every_n_steps or 0, every_n_epochs or 0, every_n_minutes or 0) < 0:
            raise RunError("Checkpoints must keep at least 1, at intervals that are not negative.")
        if mode not in ("min", "max") or export not in ("last", "best"):
            raise RunError(f"mode is {mode!r} and export is {export!r}. Use 'min' or 'max', and 'last' or 'best'.")
        self._steps, self._epochs, self._minutes = every_n_steps, every_n_epochs, every_n_minutes
        self._keep, self._monitor, self._sign, self._export = keep, monitor, 1 if mode == "min" else -1, export
        self._start_in(None)

    def _start_in(self, folder: Path | None) -> None:
        self._folder = folder
        self._best_score = math.inf
        self.best_model_path = ""  # as on ModelCheckpoint
        self._due, self._signal, self._stopping = False, 0, 0
        self._saved_step, self._saved_at = -1, 0.0
        self._handlers: dict[int, Any] = {}
        self._group: Any = None

    @override
    def state_dict(self) -> dict[str, Any]:
        return {"monitor": self._monitor, "score": self._best_score, "best": Path(self.best_model_path).name}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._folder and state_dict["monitor"] == self._monitor and (self._folder / state_dict["best"]).is_file():
            self._best_score, self.best_model_path = state_dict["score"], str(self._folder / state_dict["best"])

    @override
    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._folder = self._folder or Path(trainer.log_dir, "checkpoints")
        self._saved_step, self._saved_at = trainer.global_step, time.monotonic()
        if trainer.world_size > 1:  # ranks agree through the CPU, so that no step waits for the device
            self._group = torch.distributed.new_group(backend="gloo")
        if threading.current_thread() is threading.main_thread():
            self._handlers = {
                number: signal.signal(number, self._on_signal) for number in (signal.SIGINT, signal.SIGTERM)
            }

    @override
    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if not loop_state.at_step_boundary(trainer):
            return
        late = bool(self._minutes and time.monotonic() - self._saved_at >= 60 * self._minutes)
        flags = torch.tensor([late, self._signal])
        if self._group:
            torch.distributed.all_reduce(flags, torch.distributed.ReduceOp.MAX, self._group)
        late, self._stopping = flags.tolist()
        counted = bool(self._steps) and (loop_state.logger_step(trainer) + 1) % (self._steps or 1) == 0
        self._due |= bool(late or counted or self._stopping or _is_ending(trainer))
        if self._due and not loop_state.validates_next(trainer) and not loop_state.epoch_is_done(trainer):
            for logger in trainer.loggers:
                if isinstance(logger, MetricsFile):  # or a kill just after the save would leave a gap
                    logger.log_metrics(loop_state.unwritten_metrics(trainer), loop_state.logger_step(trainer))
            self._save(trainer)

    @override
    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if trainer.state.fn != "fit" or trainer.sanity_checking or not self._folder:
            return
        resumable = loop_state.at_step_boundary(trainer)
        if (value := trainer.callback_metrics.get(self._monitor)) is not None:
            score = self._sign * trainer.strategy.broadcast(float(value))
            if score < self._best_score:
                name = checkpoint_name(trainer.global_step) if resumable else "best-weights.ckpt"
                self._best_score, self.best_model_path = score, str(self._folder / name)
                self._due |= resumable
                if not resumable:  # gradients are waiting, so this one can be exported but not resumed
                    trainer.save_checkpoint(self.best_model_path, weights_only=True)
        if resumable and (self._due or _is_ending(trainer)) and not loop_state.epoch_is_done(trainer):
            self._save(trainer)

    @override
    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        counted = bool(self._epochs) and (trainer.current_epoch + 1) % (self._epochs or 1) == 0
        ending = _is_ending(trainer) or trainer.current_epoch + 1 == trainer.max_epochs
        if loop_state.epoch_is_done(trainer) and (self._due or counted or ending):
            self._save(trainer)

    @override
    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._release()

    @override
    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._release()

    def _release(self) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)
        self._handlers, self._group = {}, None

    def _on_signal(self, number: int, frame: Any) -> None:
        if self._signal == number == signal.SIGINT:  # a second Ctrl-C does not wait
            raise KeyboardInterrupt
        self._signal = number

    def _save(self, trainer: Any) -> None:
        assert self._folder
        monitors = [callback for callback in trainer.callbacks if isinstance(callback, Monitor)]
        for monitor in monitors:
            monitor.totals(trainer)
        path = self._folder / checkpoint_name(trainer.global_step)
        if trainer.global_step != self._saved_step and not trainer.fast_dev_run:
            trainer.save_checkpoint(path, weights_only=False)
            if trainer.is_global_zero:
                older = [other for other in saved_in(self._folder) if other <= path][: -self._keep]
                for other in (*older, *self._folder.glob(".*.partial")):
                    if str(other) != self.best_model_path:
                        other.unlink()
        self._due, self._saved_step, self._saved_at = False, trainer.global_step, time.monotonic()
        for monitor in monitors:
            monitor.restart_clock()
        if self._stopping:
            rank_zero_info(f"Stopped by {signal.Signals(self._stopping).name}. Saved {path}; resume to go on.")
            raise SystemExit(128 + self._stopping)


def _is_ending(trainer: Any) -> bool:
    return trainer.should_stop or trainer.global_step >= trainer.max_steps > 0
