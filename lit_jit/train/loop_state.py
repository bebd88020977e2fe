"""Where the Trainer's loop stands. Lightning keeps this private, so those names are here, each under test."""

from typing import Any


def at_step_boundary(trainer: Any) -> bool:
    """After a batch: no gradients are waiting for a later one."""
    return not trainer.fit_loop._should_accumulate()


def validates_next(trainer: Any) -> bool:
    return trainer.fit_loop.epoch_loop._should_check_val_fx(trainer.fit_loop._data_fetcher)


def epoch_is_done(trainer: Any) -> bool:
    """False where `max_steps` or a callback cut it short; the epoch's end hooks run all the same."""
    return trainer.fit_loop.epoch_loop._num_ready_batches_reached()


def logger_step(trainer: Any) -> int:
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def set_logger_step(trainer: Any, step: int) -> None:
    trainer.fit_loop.epoch_loop._batches_that_stepped = step


def logs_this_step(trainer: Any) -> bool:
    return trainer._logger_connector.should_update_logs


def unwritten_metrics(trainer: Any) -> dict[str, Any]:
    """What `self.log` holds for this batch. Lightning writes it only after the callbacks have run."""
    return trainer._logger_connector.metrics["log"] if logs_this_step(trainer) else {}


def restart_loader(trainer: Any) -> None:
    iter(trainer.fit_loop._data_fetcher)
