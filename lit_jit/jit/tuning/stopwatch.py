"""Times the run's own steps, from the start of a training batch to its end, and shares the result between ranks."""

import math
import statistics
import time

import torch
from lightning.pytorch import Trainer

from lit_jit.jit.sizes import batch_tensors, batches_left
from lit_jit.jit.tuning.race import Sample
from lit_jit.lightning_internals import callbacks_of

clock = time.perf_counter


class Stopwatch:
    """Waiting for data, validation and checkpoints all lie between two batches, so none of them is counted."""

    def __init__(self) -> None:
        self._start = 0.0
        self._end: float | None = None
        self._seconds = 0.0  # these four are of the sample that is being taken
        self._size = 0
        self._batches = 0
        self._first_step = 0
        self._waits: list[float] = []
        self._works: list[float] = []

    @property
    def waiting_share(self) -> float:
        """Of the time from one batch to the next. Medians leave out the rare validation and checkpoint."""
        if not self._waits:
            return 0.0
        wait = statistics.median(self._waits)
        return wait / (wait + statistics.median(self._works) or 1.0)

    def arrive(self) -> None:
        """A batch has come."""
        if self._end is not None:
            self._waits.append(clock() - self._end)

    def start(self, trainer: Trainer, batch: object) -> None:
        if not self._batches:
            self._first_step = trainer.global_step
        self._size += sum(tensor.numel() for tensor in batch_tensors(batch))
        self._start = _now(trainer)

    def stop(self, trainer: Trainer) -> bool:
        """Returns whether a sample is complete."""
        self._works.append(_now(trainer) - self._start)
        self._seconds += self._works[-1]
        self._batches += 1
        return self._batches >= trainer.accumulate_grad_batches or trainer.global_step != self._first_step

    def depart(self) -> None:
        self._end = clock()

    def forget_departure(self) -> None:
        """What comes next is no wait for data."""
        self._end = None

    def take(self, trainer: Trainer, is_steady: bool, compile_seconds: float, fault: str | None) -> Sample:
        seconds = max(self._seconds, 1e-9)
        steps_left = batches_left(trainer) / trainer.accumulate_grad_batches
        steps_left = min(
            steps_left, _seconds_left(trainer) / max(statistics.median(self._works[-20:]), 1e-9) / self._batches
        )
        figures = [seconds, max(self._size, 1), not is_steady, compile_seconds, bool(fault), -steps_left]
        if trainer.world_size > 1:  # the worst of each
            own = torch.tensor(figures, dtype=torch.float32, device=trainer.strategy.root_device)
            figures = trainer.strategy.all_gather(own).amax(0).tolist()
        self._seconds = 0.0
        self._size = 0
        self._batches = 0
        fault = fault or ("it failed on another rank" if figures[4] else None)
        return Sample(figures[0], figures[1], not figures[2], figures[3], fault, -figures[5])


def _now(trainer: Trainer) -> float:
    device = trainer.strategy.root_device
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return clock()


def _seconds_left(trainer: Trainer) -> float:
    """Under `max_time`. Each of Lightning's two packages has a Timer class of its own."""
    timers = [callback for callback in callbacks_of(trainer) if hasattr(callback, "time_remaining")]
    limits = [left for timer in timers if (left := timer.time_remaining()) is not None]
    return max(min(limits, default=math.inf), 0.0)
