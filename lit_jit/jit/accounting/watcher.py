"""Follows the Trainer through a fit, and keeps the timesheet.

Lightning tells its profiler of nearly everything that it does, so this listens there. The user's profiler hears it too.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial

from lightning.pytorch import Trainer
from torch.compiler import is_dynamo_compiling

from lit_jit.jit.accounting import timesheet as kinds
from lit_jit.jit.accounting.timesheet import Activity, Kind, Timesheet
from lit_jit.jit.compat import loops
from lit_jit.lightning_internals import callbacks_of
from lit_jit.swap import wrapped

_MOVING = ("batch_to_device", "on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
# By the last part of an action's name.
_IN_TRAINING = {
    "run_training_batch": kinds.REST_OF_STEP,
    "training_step": kinds.FORWARD,
    "backward": kinds.REST_OF_STEP,
    "optimizer_step": kinds.OPTIMIZER,
    "train_dataloader": kinds.STARTING_EPOCHS,
    "save_checkpoint": kinds.SAVING,
    **dict.fromkeys(("setup", "configure_model", "configure_optimizers"), kinds.STARTING_UP),
    **dict.fromkeys(_MOVING, kinds.MOVING_BATCHES),
}
_IN_VALIDATION = {"save_checkpoint": kinds.SAVING}
# By a base class of the callback.
_CALLBACKS = {
    "JitTransform": kinds.OWN_WORK,
    "Checkpoint": kinds.CHECKPOINT_CALLBACK,
    "ProgressBar": kinds.PROGRESS_BAR,
    "LearningRateMonitor": kinds.LOGGERS,
    "DeviceStatsMonitor": kinds.LOGGERS,
}
_LOGGERS_METHODS = ("log_metrics", "log_hyperparams", "save")
_NOT_THE_USERS = ("lightning", "pytorch_lightning")

Section = AbstractContextManager[object]


class Watcher:
    """Stands in for a few methods of the Trainer's own objects, until `stop`.

    Attributes:
        longest_wait: For one training batch.
        waits_by_length: Their seconds, by the next power of two. That tells bursts from a steady wait.
    """

    def __init__(self, trainer: Trainer, sheet: Timesheet) -> None:
        self.longest_wait = 0.0
        self.waits_by_length: defaultdict[float, float] = defaultdict(float)
        self.trainer = trainer
        self._sheet = sheet
        self._sections: dict[str, Section] = {}  # by action
        self._validation_sections: dict[str, Section] = {}
        self._is_validating = False
        self._fetch = sheet[kinds.FETCHING]
        self._waited_before = 0.0
        with ExitStack() as stack:
            for owner, name, wrapper in self._wrappers():
                stack.enter_context(wrapped(owner, name, wrapper))
            self.stop = stack.pop_all().close

    def _wrappers(self) -> Iterator[tuple[object, str, Callable[..., object]]]:
        trainer = self.trainer
        profiler = trainer.profiler  # type: ignore[attr-defined]
        yield profiler, "profile", self._section if loops.is_idle_profiler(profiler) else self._section_for_both
        yield profiler, "start", self._start
        yield profiler, "stop", self._stop
        yield trainer.fit_loop.epoch_loop.val_loop, "run", self._validate
        yield trainer.fit_loop.epoch_loop, "on_run_start", self._start_epoch
        timed = [
            (trainer.fit_loop, "setup_data", kinds.STARTING_EPOCHS),
            (loops.logger_connector(trainer), "on_batch_end", kinds.READING_METRICS),
            (loops.logger_connector(trainer), "log_metrics", kinds.LOGGERS),
        ]
        timed += [(logger, name, kinds.LOGGERS) for logger in trainer.loggers for name in _LOGGERS_METHODS]
        for owner, name, kind in timed:
            yield owner, name, partial(_timed, self._sheet[kind])

    def _section(self, profile: object, action: str) -> Section:
        """This is quicker than the idle profiler's own method, which pays for the rest of the accounting."""
        if is_dynamo_compiling():  # a compiled step must not come to depend on the clock
            return nullcontext(action)
        sections = self._validation_sections if self._is_validating else self._sections
        if action not in sections:
            kind = self._kind(action)
            sections[action] = self._sheet[kind] if kind else nullcontext(action)
        return sections[action]

    @contextmanager
    def _section_for_both(self, profile: Callable[[str], Section], action: str) -> Iterator[object]:
        with profile(action) as entered, self._section(profile, action):
            yield entered

    def _kind(self, action: str) -> Kind | None:
        """None for an action that counts for whatever it is a part of."""
        owner, _, hook = action.rpartition(".")
        if kind := (_IN_VALIDATION if self._is_validating else _IN_TRAINING).get(hook):
            return kind if owner or hook != "optimizer_step" else None  # `_start` has that one
        if hook == "on_save_checkpoint":
            return None
        for callback in callbacks_of(self.trainer):
            if owner == f"[Callback]{callback.state_key}" and _does_something(callback, hook):
                known = (_CALLBACKS[base.__name__] for base in type(callback).__mro__ if base.__name__ in _CALLBACKS)
                return next(known, None) or self._users_hook(callback, hook)
        module = self.trainer.lightning_module
        if owner.startswith("[LightningModule]") and hook.startswith("on_") and is_the_users(module, hook):
            return self._users_hook(module, hook)
        return None

    def _users_hook(self, owner: object, hook: str) -> Kind:
        return Kind("validation" if self._is_validating else "other", f"{type(owner).__name__}.{hook}")

    def _start(self, start: Callable[[str], None], action: str) -> None:
        start(action)
        if activity := self._started_by(action):
            self._waited_before = self._sheet[kinds.FETCHING].seconds
            activity.__enter__()

    def _stop(self, stop: Callable[[str], None], action: str) -> None:
        if activity := self._started_by(action):
            activity.__exit__()
        if activity is self._fetch:
            self._fetch = self._sheet[kinds.FETCHING]
            wait = self._fetch.seconds - self._waited_before
            self.longest_wait = max(self.longest_wait, wait)
            self.waits_by_length[2.0 ** math.frexp(wait)[1]] += wait
        stop(action)

    def _started_by(self, action: str) -> Activity | None:
        if is_dynamo_compiling():
            return None
        if action.endswith("].train_dataloader_next"):
            return self._fetch
        if action.endswith("].val_next"):
            return self._sheet[kinds.VALIDATION_DATA]
        return self._sheet[kinds.OPTIMIZER] if action == "optimizer_step" else None

    def _start_epoch(self, start: Callable[..., None], *args: object, **kwargs: object) -> None:
        if loops.users_workers(self.trainer):  # the first batch waits for them to start
            self._fetch = self._sheet[kinds.STARTING_EPOCHS]
        _timed(self._sheet[kinds.STARTING_EPOCHS], start, *args, **kwargs)

    def _validate(self, run: Callable[[], object]) -> object:
        self._is_validating = True
        try:
            return _timed(self._sheet[kinds.VALIDATION], run)
        finally:
            self._is_validating = False


def _timed(activity: Activity, method: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    with nullcontext() if is_dynamo_compiling() else activity:
        return method(*args, **kwargs)


def _home(owner: object, hook: str) -> str:
    return getattr(getattr(owner, hook, None), "__module__", None) or ""


def _does_something(callback: object, hook: str) -> bool:
    return not _home(callback, hook).endswith(".callbacks.callback")


def is_the_users(module: object, hook: str) -> bool:
    return _home(module, hook).partition(".")[0] not in _NOT_THE_USERS
