"""Keeps `report.time` and `report.fit_speedup` up to date during one fit."""

import time

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.rank_zero import rank_zero_info

from lit_jit.jit.accounting import timesheet as kinds
from lit_jit.jit.accounting.advice import Advisor, slow_rank
from lit_jit.jit.accounting.timesheet import Timesheet
from lit_jit.jit.accounting.watcher import Watcher, is_the_users
from lit_jit.jit.engine.base import Engine
from lit_jit.jit.report import JitReport
from lit_jit.jit.runtime.policy import FailurePolicy
from lit_jit.lightning_internals import datamodule_of


class Timekeeper:
    """The fit would have taken its real time, less the callback's own work and compiling, plus what the plan saved."""

    def __init__(self, trainer: Trainer, report: JitReport, began: float | None) -> None:
        """`began` is the clock's time when the Trainer took up this fit, which is before any hook of a callback."""
        self._report = report
        self._sheet = Timesheet()
        self._policy = FailurePolicy()
        self._watcher: Watcher | None = None
        self._cpu_before = time.process_time()
        self._compiled_before = 0.0
        self._stepping_before = 0.0
        self._saved_in_steps: float | None = 0.0
        if began is not None:  # several ranks also spend that time on finding each other
            has_data = datamodule_of(trainer) is not None or is_the_users(trainer.lightning_module, "prepare_data")
            kind = kinds.PREPARING_DATA if has_data and trainer.world_size == 1 else kinds.STARTING_UP
            self._sheet.add(kind, kinds.clock() - began)
        report.time = self._sheet.parts
        report.fit_speedup = None
        report.advice = []
        with self._policy.at_the_cost_of("dividing up its time"):
            self._watcher = Watcher(trainer, self._sheet)

    def start_batch(self, engine: Engine) -> None:
        self._compiled_before = engine.compile_seconds

    def end_batch(self, trainer: Trainer, engine: Engine) -> None:
        """Before the engine's own `end_batch`, which may settle on another plan."""
        sheet = self._sheet
        compile_seconds = engine.compile_seconds
        if compile_seconds > self._compiled_before:
            sources = [kinds.FORWARD, kinds.REST_OF_STEP] if trainer.training else [kinds.VALIDATION]
            sheet.move(compile_seconds - self._compiled_before, sources, kinds.COMPILING)
        self._compiled_before = compile_seconds
        if not trainer.training:
            return
        # On a GPU, the host waits for a step where it first reads a result.
        stepping = sheet.parts["step"] + sheet.parts["optimizer"] + sheet[kinds.READING_METRICS].seconds
        gain = engine.step_gain
        if gain is None or self._saved_in_steps is None:
            self._saved_in_steps = None
        else:
            self._saved_in_steps += (stepping - self._stepping_before) * (gain - 1)
        self._stepping_before = stepping

    def update(self, engine: Engine) -> None:
        sheet = self._sheet
        sheet.settle()
        self._report.fit_speedup = None
        if self._watcher and self._saved_in_steps is not None and self._stepping_before:
            cost = sheet[kinds.OWN_WORK].seconds + sheet.parts["compiling"]
            self._report.fit_speedup = 1 + (self._saved_in_steps + engine.saved_seconds - cost) / sheet.total

    def advise_on_data(self, trainer: Trainer) -> None:
        with self._policy.at_the_cost_of("its advice"):
            advisor = self._advisor(trainer)
            if advisor and (advice := advisor.on_part("data")):
                rank_zero_info(f"JitTransform: {advice}")

    def advise(self, trainer: Trainer, compares_ranks: bool) -> None:
        """Comparing them is a collective."""
        ranks = slow_rank(trainer, self._sheet) if compares_ranks and trainer.world_size > 1 else None
        with self._policy.at_the_cost_of("its advice"):
            advisor = self._advisor(trainer)
            self._report.advice = list(filter(None, [*(advisor.on_each_part() if advisor else ()), ranks]))

    def _advisor(self, trainer: Trainer) -> Advisor | None:
        cpu_seconds = time.process_time() - self._cpu_before
        return Advisor(trainer, self._report, self._sheet, self._watcher, cpu_seconds) if self._watcher else None

    def stop(self, engine: Engine) -> None:
        self.update(engine)
        if self._watcher:
            self._watcher.stop()
