"""Finds the number of workers, the prefetch depth and pinning for one loader. It sees nothing but timed windows."""

import math
from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from typing import NamedTuple

from lit_jit.jit.feeding.workers import Setting

_FIRST_WINDOW = 4
_LONGEST_WINDOW = 64
_SHORTEST_TRIAL = 16
_WORTH_HIDING = 0.05  # of the time from one batch to the next
_MUST_GAIN = 1.04
_HOPELESS = 1.2
_START_SECONDS = 0.5  # a guess, for forking and stopping
_REPAYS = 2  # times the price of a trial
_MARGIN = 1.25
_MOSTLY = 0.5
_WORSE = 1.5  # times the share of waiting at which a trial lost. It is then tried again.
_MOST_WORKERS = 32
_DEEPEST = 16
NO_WAIT = "the run hardly waits for its data"
UNPAID = "the batches that were left could not repay starting workers"
NO_MEMORY = "there is not enough free memory, or shared memory, for a worker"
_UNTRIED = "the run ended before they had been tried"
SLOWER = "the run was no faster with them, as happens where the step needs every core"


@dataclass(frozen=True)
class Window:
    """Some batches under one setting. Times are seconds for each."""

    batches: int
    wait: float  # the mean, so that bursts count
    rest: float  # until the next one was asked for. The longest is left out, as it may hold a validation run.
    work: float  # to build one, wherever that was done
    longest_work: float
    cpu_share: float  # of that work
    batches_left: float
    busy_cores: float = 0.0  # of this process, in the mean

    @property
    def seconds(self) -> float:
        return self.wait + self.rest

    @property
    def waiting_share(self) -> float:
        return self.wait / (self.seconds or 1.0)


class Request(NamedTuple):
    setting: Setting | None  # None is the user's own loader
    batches: int
    is_trial: bool = False


@dataclass(frozen=True)
class Limits:
    cores: float
    workers_in_memory: Callable[[int], int]  # at a prefetch depth
    may_pin: bool
    spare_threads: Callable[[], int] = lambda: 0  # how many of the step's threads may give way to workers
    threads: int = 1
    is_step_settled: Callable[[], bool] = lambda: True


Windows = Generator[Request, Window, None]


class WorkerSearch:
    """Watches for as long as the run lasts, and makes a trial whenever the wait has become worth one.

    A trial is judged by the wait and the step together, since workers may take cores from the step.

    Attributes:
        why_not: While `best` is None, the reason.
        slowdown: What the workers in use add to each step, in seconds.
    """

    def __init__(self, limits: Limits, start: Setting | None) -> None:
        self.best = start
        self.why_not = NO_WAIT
        self.slowdown = 0.0
        self._limits = limits
        self._lost_at: dict[Setting, float] = {}  # the share of waiting
        self._own = Window(0, math.inf, 0.0, 0.0, 0.0, 0.0, 0.0)  # under the user's own loader, when it last ran

    def run(self) -> Windows:
        length = _FIRST_WINDOW
        while True:
            window = yield Request(self.best, length)
            length = min(2 * length, _LONGEST_WINDOW)
            if self.best and window.batches >= _SHORTEST_TRIAL and window.seconds > self._own.seconds:
                window = yield from self._try_without(self.best, window)
            while setting := self._next_to_try(window):
                window = yield from self._try(setting, window)

    def _try(self, setting: Setting, watched: Window) -> Generator[Request, Window, Window]:
        """Returns the window of whichever is best afterwards."""
        self.why_not = _UNTRIED
        recent = yield Request(self.best, 2 * _FIRST_WINDOW, is_trial=True)  # the step may have changed since
        wait = (watched.wait * watched.batches + recent.wait * recent.batches) / (watched.batches + recent.batches)
        held = replace(recent, wait=wait, rest=min(recent.rest, watched.rest))  # an earlier trial may have slowed it
        trial = yield Request(setting, _FIRST_WINDOW, is_trial=True)
        if trial.rest < _HOPELESS * held.seconds:
            trial = yield Request(setting, max(_SHORTEST_TRIAL, 3 * setting.workers), is_trial=True)
        if trial.seconds * _MUST_GAIN < held.seconds:
            self._own = self._own if self.best else held
            self.best = setting
            self.slowdown = max(self.slowdown + trial.rest - held.rest, 0.0)
            return trial
        self._lost_at[setting] = watched.waiting_share
        self.why_not = SLOWER
        return watched

    def _try_without(self, setting: Setting, watched: Window) -> Generator[Request, Window, Window]:
        """A short trial can flatter workers. Or the step has become slower, and they are not to blame."""
        self._own = yield Request(None, _SHORTEST_TRIAL, is_trial=True)
        if watched.seconds * _MUST_GAIN < self._own.seconds:
            return watched
        self.best = None
        self.slowdown = 0.0
        self.why_not = SLOWER
        self._lost_at |= dict.fromkeys([setting, *self._candidates(self._own)], self._own.waiting_share)
        return self._own

    def _next_to_try(self, window: Window) -> Setting | None:
        for setting in self._candidates(window):
            lost_at = self._lost_at.get(setting)
            if setting != self.best and (lost_at is None or window.waiting_share > _WORSE * lost_at > 0):
                return setting
        return None

    def _candidates(self, window: Window) -> list[Setting]:
        pinned = [self.best._replace(pins=True)] if self.best and self._limits.may_pin else []
        if window.waiting_share < _WORTH_HIDING:
            return pinned
        if window.wait * window.batches_left < _REPAYS * (_START_SECONDS + _FIRST_WINDOW * window.rest):
            self.why_not = SLOWER if self._lost_at else UNPAID
            return pinned
        # Workers that compete with the step would spoil its races, and may not pay beside the plan that wins them.
        competes = window.cpu_share > _MOSTLY and window.busy_cores > self._limits.cores - 1
        if competes and window.waiting_share < _MOSTLY and not self._limits.is_step_settled():
            self.why_not = _UNTRIED
            return []
        setting = self._enough_for(window)
        if setting is None:
            self.why_not = NO_MEMORY
            return pinned
        with_own_cores = self._with_own_cores(setting, window)
        if with_own_cores and window.cpu_share > _MOSTLY:
            return with_own_cores if competes else [*with_own_cores, setting]
        fewer = [] if self.best else [setting._replace(workers=max(setting.workers // 2, 1))]
        return [setting, *fewer, *with_own_cores, *pinned]

    def _with_own_cores(self, setting: Setting, window: Window) -> list[Setting]:
        """A step on every core waits for whichever of its threads a worker has pushed aside."""
        limits = self._limits
        busy = math.ceil(min(window.work * window.cpu_share / max(window.rest, 1e-6), setting.workers))
        given = min(busy - max(int(limits.cores) - limits.threads, 0), limits.spare_threads())
        if given < 1 or setting.threads:
            return []
        workers = min(setting.workers, math.ceil(min(busy, limits.cores - 1) / max(window.cpu_share, _MOSTLY) - 0.5))
        return [setting._replace(workers=max(workers, 1), threads=limits.threads - given)]

    def _enough_for(self, window: Window) -> Setting | None:
        """Enough workers to keep up with the step, and enough batches ready to outlast the longest stall."""
        now = self.best or Setting(0)
        pace = max(window.rest, 1e-6)
        needed = max(_MARGIN * window.work / pace, now.workers + 1)
        busy_cores = self._limits.cores / max(window.cpu_share, 1e-3)
        workers = max(_rounded_up(min(needed, _MOST_WORKERS)), now.workers)
        workers = min(workers, max(math.floor(busy_cores + 0.5), now.workers, 1))
        stall = window.longest_work / max(workers * pace, window.work)
        depth = min(max(_rounded_up(stall), now.depth), _DEEPEST)
        while depth > now.depth and self._limits.workers_in_memory(depth) < workers:
            depth //= 2
        workers = min(workers, self._limits.workers_in_memory(depth))
        return now._replace(workers=workers, depth=depth) if workers >= max(now.workers, 1) else None


def _rounded_up(number: float) -> int:
    """To a power of two, so that noise does not make every window's wish a new one."""
    return 2 ** math.ceil(math.log2(max(number, 1)))
