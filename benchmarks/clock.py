"""Times training steps the same way for every contender."""

import time
from dataclasses import dataclass, field
from typing import Any

import lightning as L
import torch
from torch._dynamo.utils import counters

from lit_jit.train.monitor import peak_memory


@dataclass
class Clock:
    """Steady steps come after the first two, and compile nothing."""

    seconds: float
    start: float = 0.0
    ends: list[float] = field(default_factory=list)
    steady: list[tuple[float, int]] = field(default_factory=list)  # seconds, and token slots with padding
    frames: int = 0

    def begin(self) -> None:
        self.start = self.start or time.perf_counter()

    def step(self, slots: int) -> bool:
        """Whether enough has been timed."""
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.ends.append(time.perf_counter())
        if len(self.ends) > 2 and self.frames == counters["frames"]["total"]:
            self.steady.append((self.ends[-1] - self.ends[-2], slots))
        self.frames = counters["frames"]["total"]
        return len(self.steady) >= 2 and sum(seconds for seconds, _ in self.steady) >= self.seconds

    def result(self, slots_per_example: float) -> dict[str, Any]:
        """A few steps hold more or fewer examples than the average, so the rate of slots is what is measured, and
        the whole epoch says how many slots an example takes."""
        seconds, slots = map(sum, zip(*self.steady, strict=True))
        return {
            "examples_per_second": slots / seconds / slots_per_example,
            "first_two_steps_seconds": self.ends[1] - self.start,
            "peak_gb": peak_memory(torch.device("cuda" if torch.cuda.is_available() else "cpu")) / 1e9,
            "steady_steps": len(self.steady),
        }


class Timed(L.Callback):
    def __init__(self, seconds: float) -> None:
        self.clock = Clock(seconds)

    def on_train_batch_start(self, *args: Any) -> None:
        self.clock.begin()

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        first = batch["input_ids"] if isinstance(batch, dict) else batch
        trainer.should_stop |= self.clock.step(first.numel())


def bare_trainer(*callbacks: L.Callback, **options: Any) -> L.Trainer:
    off = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return L.Trainer(callbacks=list(callbacks), devices=1, max_epochs=-1, **off, **options)
