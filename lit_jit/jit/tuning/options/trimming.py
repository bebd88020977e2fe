"""`fewer redraws` and `fewer collections`: work between steps on which no logged value depends."""

import gc
import math
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack

from lightning.pytorch import Trainer

from lit_jit.jit.tuning.options.base import LoopOption, Option
from lit_jit.swap import wrapped

_INTERVAL = 0.2  # seconds
_HOOKS = ("on_train_batch_end", "on_validation_batch_end")
_BARS = (".callbacks.progress.tqdm_progress", ".callbacks.progress.rich_progress")
_OLDEST = 2  # of the garbage collector's generations
_AFFORDABLE = 0.005  # of the time, for full collections
_FROZEN_BY_PYTHON = 10_000  # objects, at most
clock = time.perf_counter


class FewerRedraws(LoopOption):
    """The progress bar hears of a few batches a second, and always of the last.

    Only Lightning's own hooks are skipped, which draw and do nothing else.
    """

    def __init__(self, trainer: Trainer, is_named: bool) -> None:
        super().__init__(trainer, is_named)
        self._wrappers = ExitStack()
        self._next_draw = 0.0
        self._draws = 0
        self._skips = 0
        self._drawing = 0.0  # seconds
        self._renders = 0
        self._rendering = 0.0
        self._skipped_renders = 0.0
        self._last_batch = clock()
        bar = trainer.progress_bar_callback
        self._refusal = _why_not(bar)
        for hook in () if self._refusal else _HOOKS:
            self._wrappers.enter_context(wrapped(bar, hook, self._draw_if_due))
        if not self._refusal and (display := getattr(getattr(bar, "progress", None), "live", None)):
            self._pause = 1 / display.refresh_per_second
            self._wrappers.enter_context(wrapped(display, "refresh", self._timed_render))

    @property
    def why_not(self) -> str | None:
        return self._refusal or (None if self._skips else "the steps take longer than the time between two redraws")

    @property
    def saved_seconds(self) -> float:
        in_hooks = self._skips * self._drawing / max(self._draws, 1)
        return in_hooks + self._skipped_renders * self._rendering / max(self._renders, 1)

    def _timed_render(self, render: Callable[[], None]) -> None:
        """Rich renders in a thread of its own, which holds the interpreter's lock and so stalls the step."""
        start = time.thread_time()
        render()
        if threading.current_thread() is not threading.main_thread():
            self._renders += 1
            self._rendering += time.thread_time() - start

    def _draw_if_due(self, hook: Callable[..., None], trainer: Trainer, *args: object, **kwargs: object) -> None:
        start = clock()
        batch_seconds = start - self._last_batch
        self._last_batch = start
        if start < self._next_draw and not _is_last(trainer):
            self._skips += 1
            if self._renders:
                self._skipped_renders += min(batch_seconds / (self._pause + self._rendering / self._renders), 1)
            return
        hook(trainer, *args, **kwargs)
        self._next_draw = start + _INTERVAL
        self._draws += 1
        self._drawing += clock() - start

    def leave(self) -> None:
        self._wrappers.close()


class FewerCollections(LoopOption):
    """A full garbage collection reads every object of the process, and many small examples keep setting one off.

    Once two of them have come too close together, the objects that survive one are frozen until another is affordable.
    Newer garbage goes as soon as before, and a call of `gc.collect()` still sees everything.
    """

    def __init__(self, trainer: Trainer, is_named: bool) -> None:
        super().__init__(trainer, is_named)
        self._is_left_alone = gc.get_freeze_count() > _FROZEN_BY_PYTHON
        self._is_at_work = False
        self._is_frozen = False
        self._is_automatic = False
        self._start = 0.0
        self._affordable_at = -math.inf
        self._minor_collections = 0  # since the last full one
        self._price = 0.0  # the seconds of full collections that each minor one used to bring about
        self._saved = 0.0
        if not self._is_left_alone:
            gc.callbacks.append(self._on_collection)

    @property
    def why_not(self) -> str | None:
        if self._is_left_alone:
            return "the program calls gc.freeze() itself"
        return None if self._is_at_work else "the run hardly collects garbage"

    @property
    def saved_seconds(self) -> float:
        return self._saved

    def _on_collection(self, phase: str, info: dict[str, int]) -> None:
        if info["generation"] == _OLDEST:
            handle = self._before_full if phase == "start" else self._after_full
            handle()
        elif info["generation"] == _OLDEST - 1 and phase == "stop":
            self._minor_collections += 1
            self._saved += self._price

    def _before_full(self) -> None:
        self._start = clock()
        young, _, old = gc.get_count()
        young_limit, _, old_limit = gc.get_threshold()
        self._is_automatic = gc.isenabled() and old > old_limit and young > young_limit
        if not self._is_automatic or self._start >= self._affordable_at:
            self._thaw()

    def _after_full(self) -> None:
        seconds = clock() - self._start
        if self._is_at_work:
            self._saved -= seconds * self._is_automatic
        elif self._is_automatic and self._start < self._affordable_at:
            self._is_at_work = True
            self._price = seconds / max(self._minor_collections, 1)
        self._minor_collections = 0
        if not self._is_frozen:
            self._affordable_at = self._start + seconds / _AFFORDABLE
            if self._is_at_work:
                gc.freeze()
                self._is_frozen = True

    def _thaw(self) -> None:
        if self._is_frozen:
            gc.unfreeze()
        self._is_frozen = False

    def leave(self) -> None:
        if not self._is_left_alone:
            gc.callbacks.remove(self._on_collection)
        self._thaw()


def _is_last(trainer: Trainer) -> bool:
    if not trainer.training:
        return trainer.fit_loop.epoch_loop.val_loop.batch_progress.is_last_batch
    return trainer.is_last_batch or trainer.should_stop or trainer.global_step == trainer.max_steps


def _why_not(bar: object) -> str | None:
    if bar is None:
        return "the run has no progress bar"
    if not all(getattr(getattr(bar, hook), "__module__", "").endswith(_BARS) for hook in _HOOKS):
        return "the progress bar has hooks of its own"
    is_counted_in_batches = hasattr(bar, "init_train_tqdm")
    return "the progress bar has a refresh_rate of its own" if is_counted_in_batches and bar.refresh_rate != 1 else None  # type: ignore[attr-defined]


FEWER_REDRAWS = Option("fewer redraws", 220, loop=FewerRedraws)
FEWER_COLLECTIONS = Option("fewer collections", 230, loop=FewerCollections)
