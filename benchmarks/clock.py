"""Times training steps the same way for every contender."""

import statistics
import time
from collections import Counter
from typing import Any

import lightning as L
import torch
from torch._dynamo.utils import counters

from benchmarks.breakdown import seconds_by_kind
from benchmarks.matmul import matmul_rate
from lit_jit.train.monitor import peak_memory

# A shared machine drifts, so its matmul rate is taken between the steps: this often, and for this share of their time.
_PROBE_EVERY, _PROBE_SHARE = 2.0, 0.05


class Clock:
    """Steady steps come after the first two, and compile nothing."""

    def __init__(self, seconds: float, accelerator: str, precision: str, profile: bool = False) -> None:
        self.seconds, self.accelerator, self.precision, self.profile = seconds, accelerator, precision, profile
        self.steps = self.frames = self.slots = 0
        self.began = self.since = self.start_up = self.unprobed = 0.0
        self.steady: list[float] = []
        self.rates: list[float] = []
        self.kinds: Counter[str] = Counter()
        self.profiler: Any = None

    def begin(self) -> None:
        self.began = self.began or time.perf_counter()

    def step(self, slots: int) -> bool:
        """Call at a step's end with its token slots, padding included. Returns whether enough has been timed."""
        if self.accelerator == "cuda":
            torch.cuda.synchronize()
        now, self.steps = time.perf_counter(), self.steps + 1
        if self.steps <= 2:
            self.start_up = now - self.began
        if self.profiler:
            self.profiler.stop()
        if self.steps > 2 and self.frames == counters["frames"]["total"]:
            self.steady.append(now - self.since)
            self.slots, self.unprobed = self.slots + slots, self.unprobed + self.steady[-1]
            self.kinds.update(seconds_by_kind(self.profiler) if self.profiler else {})
        self.frames = counters["frames"]["total"]
        done = bool(self.steady) and sum(self.steady) >= self.seconds
        if self.steps == 2 or done or self.unprobed >= _PROBE_EVERY:
            self.rates.append(matmul_rate(self.accelerator, self.precision, _PROBE_SHARE * (self.unprobed or 10)))
            self.unprobed = 0.0
        self.profiler = torch.profiler.profile() if self.profile and self.steps >= 2 and not done else None
        if self.profiler:
            self.profiler.start()
        self.since = time.perf_counter()
        return done

    def result(self, slots_per_example: float) -> dict[str, Any]:
        """A few steps hold more or fewer examples than the average, so the rate of slots is what is measured, and
        the whole epoch says how many slots an example takes."""
        seconds = sum(self.steady)
        return {
            "examples_per_second": self.slots / seconds / slots_per_example,
            "slots_per_example": slots_per_example,
            "first_two_steps_seconds": self.start_up,
            "peak_gb": peak_memory(torch.device(self.accelerator)) / 1e9,
            "steady_steps": len(self.steady),
            "step_seconds": seconds / len(self.steady),
            "gflops": statistics.mean(self.rates),
        } | ({"shares": {kind: spent / seconds for kind, spent in self.kinds.items()}} if self.profile else {})


class Timed(L.Callback):
    def __init__(self, clock: Clock) -> None:
        self.clock = clock

    def on_train_batch_start(self, *args: Any) -> None:
        self.clock.begin()

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        first = batch["input_ids"] if isinstance(batch, dict) else batch
        trainer.should_stop |= self.clock.step(first.numel())


def bare_trainer(*callbacks: L.Callback, **options: Any) -> L.Trainer:
    off = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return L.Trainer(callbacks=list(callbacks), devices=1, max_epochs=-1, **off, **options)
