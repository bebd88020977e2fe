"""Points a Trainer at the run folder for the length of a run."""

from contextlib import AbstractContextManager

from lightning.fabric.plugins import TorchCheckpointIO
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint

from lit_jit.formats import Settings
from lit_jit.lightning_internals import callbacks_of, is_default_logger, trainer_using
from lit_jit.train.checkpointing.callback import Checkpoints
from lit_jit.train.checkpointing.files import AtomicCheckpointIO
from lit_jit.train.checkpointing.resume import Resumable
from lit_jit.train.checkpointing.signals import PromptExit
from lit_jit.train.logging.metrics_file import MetricsFile
from lit_jit.train.logging.monitor import Monitor
from lit_jit.train.recorder import Recorder
from lit_jit.train.run import Run


def users_checkpoints(trainer: Trainer) -> Checkpoints | None:
    return next((callback for callback in callbacks_of(trainer) if isinstance(callback, Checkpoints)), None)


def wired(trainer: Trainer, run: Run, settings: Settings) -> AbstractContextManager[None]:
    """Lightning's default logger and checkpoint give way to the run's. The user's own stay."""
    callbacks = [callback for callback in callbacks_of(trainer) if not _is_default_checkpoint(callback)]
    checkpoints = users_checkpoints(trainer)
    if checkpoints:
        checkpoints.forget_run()
    elif trainer.checkpoint_callbacks:
        callbacks.append(Checkpoints())

    loggers = [logger for logger in trainer.loggers if not is_default_logger(logger, trainer)]
    metrics_file = MetricsFile(run.folder) if trainer.loggers else None
    if metrics_file:
        loggers.append(metrics_file)

    monitor = Monitor()
    callbacks += [PromptExit(), monitor, Resumable(settings), Recorder(run, monitor, metrics_file)]
    callbacks.sort(key=lambda callback: isinstance(callback, Checkpoint))  # those go last, as in any Trainer

    checkpoint_io = trainer.strategy.checkpoint_io
    if type(checkpoint_io) is TorchCheckpointIO:
        checkpoint_io = AtomicCheckpointIO()
    return trainer_using(trainer, callbacks, loggers, checkpoint_io)


def _is_default_checkpoint(callback: Callback) -> bool:
    if type(callback) is not ModelCheckpoint:
        return False
    default = ModelCheckpoint()
    names = ("dirpath", "filename", "state_key", "save_top_k", "save_last", "save_weights_only")
    return all(getattr(callback, name) == getattr(default, name) for name in names)
