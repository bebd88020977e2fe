"""Times a language model's training steps, the same way for every contender."""

import time
from collections import Counter

import lightning as L
import torch
from torch._dynamo.utils import counters

from benchmarks.breakdown import seconds_by_kind
from benchmarks.turns import Baton
from lit_jit.train.memory import peak_memory

_WARM_UP_STEPS = 2


class Clock:
    """A turn's figure is its seconds for one token slot. Steps that compile, or warm a GPU's shape up, are left out."""

    def __init__(self, baton: Baton, accelerator: str, profile: bool = False) -> None:
        self._baton = baton
        self._accelerator = accelerator
        self._profile = profile
        self._profiler: torch.profiler.profile | None = None
        self._kinds: Counter[str] = Counter()
        self._steps = 0
        self._frames = 0
        self._seen_slots: set[int] = set()
        self._since: float | None = None
        self._turn_seconds = 0.0
        self._turn_slots = 0
        self._timed_seconds = 0.0

    def begin(self) -> None:
        self._since = self._since or time.perf_counter()

    def step(self, slots: int) -> bool:
        """Call at a step's end with its token slots, padding included. Returns whether the run is to stop."""
        if self._accelerator == "cuda":
            torch.cuda.synchronize()
        seconds = time.perf_counter() - self._since
        self._steps += 1
        if self._steps < _WARM_UP_STEPS:
            return False
        if self._profiler:
            self._profiler.stop()
        has_compiled = self._frames != counters["frames"]["total"]
        self._frames = counters["frames"]["total"]
        is_new_shape = self._accelerator == "cuda" and slots not in self._seen_slots  # cuDNN builds a plan for each
        self._seen_slots.add(slots)
        if self._steps == _WARM_UP_STEPS:
            goes_on = self._baton.pass_on({"first_two_steps_seconds": seconds})
        else:
            goes_on = has_compiled or is_new_shape or self._count(seconds, slots)
        self._profiler = torch.profiler.profile() if self._profile and goes_on else None
        if self._profiler:
            self._profiler.start()
        self._since = time.perf_counter()
        return not goes_on

    def _count(self, seconds: float, slots: int) -> bool:
        self._kinds.update(seconds_by_kind(self._profiler) if self._profiler else {})
        self._timed_seconds += seconds
        self._turn_seconds += seconds
        self._turn_slots += slots
        if self._turn_seconds < self._baton.turn_length:
            return True
        seconds_a_slot = self._turn_seconds / self._turn_slots
        self._turn_seconds = 0.0
        self._turn_slots = 0
        return self._baton.pass_on(seconds_a_slot)

    def result(self, slots_per_example: float) -> dict:
        """A few steps hold more or fewer examples than most, so the whole epoch says how many slots one takes."""
        found = {"slots_per_example": slots_per_example, "peak_gb": peak_memory(torch.device(self._accelerator)) / 1e9}
        shares = {kind: spent / self._timed_seconds for kind, spent in self._kinds.items()}
        return found | ({"shares": shares} if shares else {})


class Timed(L.Callback):
    def __init__(self, clock: Clock) -> None:
        self.clock = clock

    def on_train_batch_start(self, *args: object) -> None:
        self.clock.begin()

    def on_train_batch_end(self, trainer: L.Trainer, module: object, outputs: object, batch: dict, index: int) -> None:
        trainer.should_stop |= self.clock.step(batch["input_ids"].numel())
