"""`fewer redraws`: the progress bar hears of at most a few batches a second. No logged value depends on it."""

import time
from collections.abc import Callable
from contextlib import ExitStack

from lightning.pytorch import Trainer

from lit_jit.jit.tuning.options.base import LoopOption, Option
from lit_jit.swap import wrapped

_INTERVAL = 0.2  # seconds
_HOOKS = ("on_train_batch_end", "on_validation_batch_end")
_BARS = (".callbacks.progress.tqdm_progress", ".callbacks.progress.rich_progress")
clock = time.perf_counter


class FewerRedraws(LoopOption):
    """It skips only Lightning's own hooks, which draw and do nothing else. The last batch is always drawn."""

    def __init__(self, trainer: Trainer, is_named: bool) -> None:
        super().__init__(trainer, is_named)
        self._wrappers = ExitStack()
        self._next_draw = 0.0
        self._draws = 0
        self._skips = 0
        self._drawing = 0.0  # seconds
        bar = trainer.progress_bar_callback
        self._refusal = _why_not(bar)
        for hook in () if self._refusal else _HOOKS:
            self._wrappers.enter_context(wrapped(bar, hook, self._draw_if_due))

    @property
    def why_not(self) -> str | None:
        return self._refusal or (None if self._skips else "the steps take longer than the time between two redraws")

    @property
    def saved_seconds(self) -> float:
        return self._skips * self._drawing / max(self._draws, 1)

    def _draw_if_due(self, hook: Callable[..., None], trainer: Trainer, *args: object, **kwargs: object) -> None:
        start = clock()
        if start < self._next_draw and not _is_last(trainer):
            self._skips += 1
            return
        hook(trainer, *args, **kwargs)
        self._next_draw = start + _INTERVAL
        self._draws += 1
        self._drawing += clock() - start

    def leave(self) -> None:
        self._wrappers.close()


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
