"""What the batches of one loader cost: for the search, and for `report.fit_speedup`."""

import statistics
import time
from dataclasses import dataclass

from lit_jit.jit.feeding.search import Window
from lit_jit.jit.feeding.workers import Delivery


class Timings:
    """Of the batches since the last window."""

    def __init__(self) -> None:
        self.waits: list[float] = []
        self.rests: list[float] = []
        self.works: list[float] = []
        self.cpu_seconds = 0.0
        self._began = time.perf_counter()
        self._cpu_before = time.process_time()

    def add(self, wait: float, rest: float, delivery: Delivery) -> None:
        self.waits.append(wait)
        self.rests.append(rest)
        self.works.append(delivery.seconds)
        self.cpu_seconds += delivery.cpu_seconds

    def window(self, batches_left: float) -> Window:
        return Window(
            batches=len(self.waits),
            wait=statistics.fmean(self.waits),
            rest=statistics.fmean(sorted(self.rests)[:-1]),
            work=statistics.fmean(self.works),
            longest_work=max(self.works),
            cpu_share=min(self.cpu_seconds / (sum(self.works) or 1.0), 1.0),
            batches_left=batches_left,
            busy_cores=(time.process_time() - self._cpu_before) / (time.perf_counter() - self._began),
        )


class Saving:
    """Against the user's own loader.

    What that would have cost follows from its own few waits, from the workers' time, or from their processor time.
    Each overstates, by a cold start or by crowded cores, so the least counts.
    """

    def __init__(self) -> None:
        self.cost = 0.0  # of waits, trials and checks
        self._own = _Totals()
        self._ours = _Totals()

    def add_own(self, wait: float, delivery: Delivery) -> None:
        self._own.add(wait, delivery.cpu_seconds)

    def add_ours(self, cost: float, delivery: Delivery, users_workers: int) -> None:
        self.cost += cost
        self._ours.add(delivery.seconds / users_workers, delivery.cpu_seconds)

    @property
    def seconds(self) -> float:
        guesses = [self._ours.seconds]
        if self._own.cpu_seconds:
            guesses.append(self._own.seconds * self._ours.batches / self._own.batches)
            guesses.append(self._own.seconds * self._ours.cpu_seconds / self._own.cpu_seconds)
        return min(guesses) - self.cost


@dataclass
class _Totals:
    batches: int = 0
    seconds: float = 0.0
    cpu_seconds: float = 0.0

    def add(self, seconds: float, cpu_seconds: float) -> None:
        self.batches += 1
        self.seconds += seconds
        self.cpu_seconds += cpu_seconds
