"""Points a Trainer at the run folder for the length of a run."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning.fabric.plugins import TorchCheckpointIO
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint

from lit_jit.train.checkpoint_files import AtomicCheckpointIO
from lit_jit.train.checkpoints import Checkpoints
from lit_jit.train.metrics_file import MetricsFile


@contextmanager
def wired(trainer: Any, folder: Path, ours: list[Callback]) -> Iterator[Checkpoints | None]:
    """Afterwards the Trainer is as it was, so that a later `fit` cannot write into this run."""
    callbacks, loggers, io = trainer.callbacks, trainer.loggers, trainer.strategy.checkpoint_io
    kept = [callback for callback in callbacks if not _is_default_checkpoint(callback)]
    checkpoints = next((callback for callback in kept if isinstance(callback, Checkpoints)), None)
    if checkpoints is None and any(isinstance(callback, Checkpoint) for callback in callbacks):
        kept.append(checkpoints := Checkpoints())
    if checkpoints:
        checkpoints._start_in(folder / "checkpoints")
    trainer.callbacks = sorted([*kept, *ours], key=lambda callback: isinstance(callback, Checkpoint))
    if loggers:
        trainer.loggers = [
            *(logger for logger in loggers if not _is_default_logger(logger, trainer)),
            MetricsFile(folder),
        ]
    if type(io) is TorchCheckpointIO:
        trainer.strategy.checkpoint_io = AtomicCheckpointIO()
    # As in fit's own validation: one compile serves both, and what a module caches stays usable for training.
    inference_mode, trainer.validate_loop.inference_mode = trainer.validate_loop.inference_mode, False
    try:
        yield checkpoints
    finally:
        trainer.validate_loop.inference_mode = inference_mode
        trainer.callbacks, trainer.loggers, trainer.strategy.checkpoint_io = callbacks, loggers, io


def _is_default_checkpoint(callback: Any) -> bool:
    if type(callback) is not ModelCheckpoint:
        return False
    default = ModelCheckpoint()
    names = ("dirpath", "filename", "state_key", "save_top_k", "save_last", "save_weights_only")
    return all(getattr(callback, name) == getattr(default, name) for name in names)


def _is_default_logger(logger: Any, trainer: Any) -> bool:
    from lightning.pytorch.trainer.connectors.logger_connector import logger_connector as chooser

    has_board = chooser._TENSORBOARD_AVAILABLE or chooser._TENSORBOARDX_AVAILABLE
    return (
        type(logger) is (chooser.TensorBoardLogger if has_board else chooser.CSVLogger)
        and logger.name == "lightning_logs"
        and Path(logger.save_dir) == Path(trainer.default_root_dir)
    )
