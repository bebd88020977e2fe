"""Runs the options that act between steps. They change no step, so they have no race. Each fit starts them anew."""

from collections.abc import Callable
from contextlib import suppress

from lightning.pytorch import Trainer

from lit_jit.jit.errors import brief, is_unforeseen
from lit_jit.jit.report import JitReport
from lit_jit.jit.tuning.options import Permissions, all_options
from lit_jit.jit.tuning.options.base import LoopOption, Option
from lit_jit.jit.tuning.plans import Plan


class LoopOptions:
    """A named plan gets those that it names, and any other run all that are permitted."""

    def __init__(self, trainer: Trainer, named: Plan | None, permissions: Permissions, may_time: bool) -> None:
        self._running: dict[Option, LoopOption] = {}
        self._left_out: dict[Option, str] = {}
        self._shown: object = None
        for option in all_options():
            if option.loop is None or (named is not None and option not in named.options):
                continue
            refusal = None if named is not None else permissions.refusal(option)
            if named is None and option.needs_permission and not may_time:
                refusal = refusal or "deterministic=True rules out timing"
            if refusal:
                self._left_out[option] = refusal
            else:
                self._guarded(option, lambda option=option: self._start(option, trainer, named is not None))  # type: ignore[misc]

    @property
    def saved_seconds(self) -> float:
        return sum(running.saved_seconds for running in self._running.values())

    @property
    def is_timing(self) -> bool:
        return any(running.is_timing for running in self._running.values())

    def start_batch(self, trainer: Trainer, is_step_settled: bool) -> None:
        for option, running in list(self._running.items()):
            running.is_step_settled = is_step_settled
            self._guarded(option, lambda running=running: running.start_batch(trainer))  # type: ignore[misc]

    def show(self, report: JitReport, is_chosen: bool) -> None:
        """Those that are at work join the name of the step's plan, once there is one."""
        report.notes += [note for running in self._running.values() for note in running.notes]
        reasons = self._left_out | {option: running.why_not for option, running in self._running.items()}
        if not is_chosen or report.plan is None or (report.plan, reasons) == self._shown:
            return
        in_use = {option for option, reason in reasons.items() if reason is None}
        report.plan = Plan(Plan.named(report.plan).for_steps.options | in_use).name
        for trial in report.trials:
            if trial["outcome"] == "chosen":
                trial["name"] = Plan(Plan.named(trial["name"]).for_steps.options | in_use).name
        known = report.not_tried | {option.name: reason for option, reason in reasons.items()}
        report.not_tried = {name: reason for name, reason in known.items() if reason}
        self._shown = (report.plan, reasons)

    def leave(self) -> None:
        for running in self._running.values():
            running.leave()

    def _start(self, option: Option, trainer: Trainer, is_named: bool) -> None:
        assert option.loop is not None
        self._running[option] = option.loop(trainer, is_named)

    def _guarded(self, option: Option, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            if not is_unforeseen(error):
                raise
            self._left_out[option] = f"it raised {brief(error)}"
            with suppress(Exception):
                self._running.pop(option).leave()
