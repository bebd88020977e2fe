"""Decides which training steps are measured, and turns each measurement into the report, a widening or a warning."""

from torch import nn

from lit_jit.jit import left_eager, select, widen
from lit_jit.jit.coverage import Meter
from lit_jit.jit.report import left_eager_text
from lit_jit.jit.selection import Selection
from lit_jit.jit.tracker import Tracker

_LOW = 0.5


class Survey:
    """Measures steps 0, 4, 16, 64 and so on, and the next one whenever what is compiled has changed."""

    def __init__(self, selection: Selection, tracker: Tracker) -> None:
        self._selection = selection
        self._tracker = tracker
        self._measured_at: object = None
        self._period = 0
        self._withdrawals_before = 0
        self._odd_calls_before = 0
        self._second_look = False

    def start_step(self, pl_module: nn.Module, global_step: int) -> None:
        self._period = max(global_step.bit_length() - 1, 0) // 2
        if self._state() != self._measured_at:
            self._tracker.meter = Meter(pl_module)
            self._withdrawals_before = self._withdrawals()
            self._odd_calls_before = self._tracker.odd_calls

    def end_step(self, pl_module: nn.Module, batches_left: float) -> bool:
        """Returns whether the next step is to be measured too, after the selection has been applied again."""
        meter = self._tracker.meter
        self._tracker.meter = None
        assert meter is not None
        report = self._tracker.report
        found = widen.leftovers(meter.eager_work(), self._selection.modules)
        report.coverage = round(max(1.0 - sum(leftover.share for leftover in found), 0.0), 6)
        report.left_eager = left_eager.describe(found, report.coverage, pl_module, self._selection)
        # A step that gave up a graph half-way, was skipped, or had a penalty may not be like those that follow.
        unusual = meter.saw_nothing() or self._odd_calls_before != self._tracker.odd_calls
        if self._withdrawals_before != self._withdrawals() or (unusual and not self._second_look):
            self._second_look |= unusual
            return True
        # A resumed run measures its first step, which the run that it continues would not have.
        widening = self._selection.widening
        if self._measured_at is not None or widening.settled_in != self._period:
            widening.settled_in = None
            if self._selection.widen(pl_module, found, report.coverage):
                return True
            if widen.calls_cost_too_much(meter.flops_per_compiled_call(), batches_left) and self._selection.merge():
                return True
        widening.settled_in = self._period
        self._measured_at = self._state()
        self._second_look = False
        self._warn_if_low(pl_module)
        return False

    def warn_at_end(self, pl_module: nn.Module) -> None:
        report = self._tracker.report
        if self._tracker.warned or self._tracker.is_tuned:
            return
        if report.steps and self._measured_at is not None and report.compiled_steps < _LOW * report.steps:
            self._tracker.warn(
                "coverage",
                f"only {report.compiled_steps} of {report.steps} training steps ran a compiled graph. "
                "The table's remarks say why; module_selector='@step' compiles whatever the step runs.",
            )
        elif not report.graphs and (report.modules or not self._selection.choices):
            self._warn_of_zero_graphs(pl_module)

    def _state(self) -> object:
        report = self._tracker.report
        return self._period, report.fallbacks, self._withdrawals(), len(self._selection.choices)

    def _withdrawals(self) -> int:
        return sum(group.widened and group.eager for group in self._selection.groups)

    def _warn_if_low(self, pl_module: nn.Module) -> None:
        report = self._tracker.report
        if report.coverage >= _LOW or self._tracker.is_tuned:  # its speed was measured
            return
        largest = report.left_eager[0].advice if report.left_eager else ""
        if largest in self._tracker.warned or (self._tracker.warned and not report.graphs):
            return  # that had its own warning
        if not report.graphs:
            self._warn_of_zero_graphs(pl_module)
            return
        problem = "most of the step is eager" if report.compiled_steps else "training bypasses what was compiled"
        self._tracker.warn("coverage", f"{problem}: coverage is {report.coverage:.0%}. {left_eager_text(report)}")

    def _warn_of_zero_graphs(self, pl_module: nn.Module) -> None:
        report = self._tracker.report
        reasons = [remark for module in report.modules for remark in module.remarks()[:1]] + report.notes
        if not reasons and not self._selection.steps:
            reasons = [select.nothing_to_compile(pl_module)]
        reasons.append(left_eager_text(report))
        self._tracker.warn("coverage", f"compiled zero graphs, so the model ran eagerly: {' '.join(reasons)}".strip())
