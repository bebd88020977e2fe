"""Decides which training steps are measured, and turns each measurement into the report, a widening or a warning."""

import re
from collections import defaultdict
from dataclasses import replace

from torch import nn

from lit_jit.jit.measure.meter import Meter
from lit_jit.jit.report import EagerPart, left_eager_text
from lit_jit.jit.runtime.tracker import Tracker
from lit_jit.jit.selection import selectors, widening
from lit_jit.jit.selection.selection import Selection
from lit_jit.jit.selection.widening import ENOUGH, Leftover

_LOW = 0.5
_SMALLEST = 0.01
_MOST = 3


class CoverageMonitor:
    """Measures steps 0, 4, 16, 64 and so on, and the next one whenever what is compiled has changed."""

    def __init__(self, selection: Selection, tracker: Tracker) -> None:
        self._selection = selection
        self._tracker = tracker
        self._policy = tracker.policy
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
        found = widening.leftovers(meter.eager_work(), self._selection.modules)
        report.coverage = round(max(1.0 - sum(leftover.share for leftover in found), 0.0), 6)
        report.left_eager = _describe(found, report.coverage, pl_module, self._selection)
        # A step that gave up a graph half-way, was skipped, or had a penalty may not be like those that follow.
        unusual = meter.saw_nothing() or self._odd_calls_before != self._tracker.odd_calls
        if self._withdrawals_before != self._withdrawals() or (unusual and not self._second_look):
            self._second_look |= unusual
            return True
        # A resumed run measures its first step, which the run that it continues would not have.
        before = self._selection.widening
        if self._measured_at is not None or before.settled_in != self._period:
            measured = widening.Measurement(found, report.coverage, meter.flops_per_compiled_call(), batches_left)
            self._selection.widening = widening.widen(before, measured, self._selection.scope(pl_module))
            if self._selection.widening != before:
                return True
        self._selection.widening = replace(self._selection.widening, settled_in=self._period)
        self._measured_at = self._state()
        self._second_look = False
        self._warn_if_low(pl_module)
        return False

    def warn_at_end(self, pl_module: nn.Module) -> None:
        report = self._tracker.report
        if self._policy.warned or not self._policy.is_talkative:
            return
        if report.steps and self._measured_at is not None and report.compiled_steps < _LOW * report.steps:
            self._policy.warn(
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
        if report.coverage >= _LOW or not self._policy.is_talkative:
            return
        largest = report.left_eager[0].advice if report.left_eager else ""
        has_given_up = any(group.eager and group.report.fallbacks for group in self._selection.groups)
        if largest in self._policy.warned or has_given_up or (self._policy.warned and not report.graphs):
            return  # that had its own warning
        if not report.graphs:
            self._warn_of_zero_graphs(pl_module)
            return
        problem = "most of the step is eager" if report.compiled_steps else "training bypasses what was compiled"
        self._policy.warn("coverage", f"{problem}: coverage is {report.coverage:.0%}. {left_eager_text(report)}")

    def _warn_of_zero_graphs(self, pl_module: nn.Module) -> None:
        report = self._tracker.report
        reasons = [remark for module in report.modules for remark in module.remarks()[:1]] + report.notes
        if not reasons and not self._selection.steps:
            reasons = [selectors.nothing_to_compile(pl_module)]
        reasons.append(left_eager_text(report))
        self._policy.warn("coverage", f"compiled zero graphs, so the model ran eagerly: {' '.join(reasons)}".strip())


def _describe(found: list[Leftover], coverage: float, pl_module: nn.Module, selection: Selection) -> list[EagerPart]:
    """Puts the work that a step left eager into words, each part with the setting that would take it in."""
    paths = {module: name for name, module in pl_module.named_modules()}
    alike: defaultdict[tuple, list[Leftover]] = defaultdict(list)
    for leftover in found:
        path = "" if leftover.module is None else paths.get(leftover.module, "")
        alike[re.sub(r"\b\d+\b", "*", path), type(leftover.module), leftover.cause].append(leftover)
    parts = []
    for members in alike.values():
        first = members[0]
        names = [paths.get(member.module, "") for member in members if member.module is not None]
        if not names:
            name = "the step's own code"
        else:
            name = names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} like it"
        share = sum(member.share for member in members)
        parts.append(EagerPart(name, share, _advice(first, names, coverage, selection)))
    parts.sort(key=lambda part: -part.share)
    return [part for part in parts[:_MOST] if part.share >= _SMALLEST]


def _advice(leftover: Leftover, names: list[str], coverage: float, selection: Selection) -> str:
    if leftover.cause:
        return leftover.cause
    if leftover.module in selection.modules:
        return "it is selected: see its remarks"
    has_tried_step = bool(selection.steps) or selection.widening.step is False
    if has_tried_step and not (leftover.selectable and selection.is_auto):
        return "the step's graphs could not take it in: see their remarks"
    if leftover.selectable and not selection.is_auto and coverage < ENOUGH:
        return "set module_selector='@auto'"
    if leftover.selectable and len(names) == 1:
        return f"add JitConfig({names[0]!r})"
    return "set module_selector='@step'"
