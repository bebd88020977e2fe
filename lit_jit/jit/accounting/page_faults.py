"""A gain that no race shows. Trying `heap kept` leaves glibc's limits where they suit training, for eager steps too."""

import os
import statistics
from typing import NamedTuple

_LEAST_STEPS = 12  # before the trial. In the first few, glibc is still adapting by itself.
_SETTLED_STEPS = 8  # the last ones before the trial


class _Step(NamedTuple):
    seconds: float
    kernel_seconds: float


class PageFaults:
    """Compares eager steps before and after that trial.

    Steps may get cheaper for other reasons, so the gain counts only as far as the time in the kernel has fallen too.
    """

    def __init__(self) -> None:
        self._before: list[_Step] = []
        self._after: list[_Step] = []
        self._steps = self._before
        self._kernel_seconds = 0.0
        self._start = 0.0

    def start_batch(self) -> None:
        self._start = os.times().system

    def end_batch(self) -> None:
        self._kernel_seconds += os.times().system - self._start

    def end_step(self, seconds: float, is_plain_eager: bool, keeps_heap: bool) -> None:
        if keeps_heap:
            self._steps = self._after
        if is_plain_eager:
            self._steps.append(_Step(seconds, self._kernel_seconds))
        self._kernel_seconds = 0.0

    @property
    def gain(self) -> float:
        if len(self._before) < _LEAST_STEPS or not self._after:
            return 1.0
        before = _typical(self._before[-_SETTLED_STEPS:])
        after = _typical(self._after)
        saved = min(before.seconds - after.seconds, before.kernel_seconds - after.kernel_seconds)
        return before.seconds / (before.seconds - max(saved, 0.0))


def _typical(steps: list[_Step]) -> _Step:
    """The kernel's time comes in ticks, so it needs a mean."""
    seconds, kernel_seconds = zip(*steps, strict=True)
    return _Step(statistics.median(seconds), statistics.fmean(kernel_seconds))
