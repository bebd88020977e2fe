"""What all the groups of one callback share."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field

from lit_jit.jit.coverage import Meter
from lit_jit.jit.report import JitReport, ModuleReport
from lit_jit.jit.step_code import Habits


@dataclass
class Tracker:
    report: JitReport = field(default_factory=JitReport)
    rank: int = 0
    graph_runs: int = 0
    odd_calls: int = 0  # those that had a graph to run, or could have had one, and ran eagerly
    meter: Meter | None = None  # while a training step is being measured
    code: Habits = field(default_factory=Habits)  # of the model and the callbacks
    waiting: list[Callable[[], None]] | None = None  # for the end of the batch, while one is running
    warned: set[str] = field(default_factory=set)

    def warn(self, cause: str, message: str) -> None:
        """One cause, one warning."""
        if cause not in self.warned:
            self.warned.add(cause)
            warnings.warn(f"JitTransform: {message}", stacklevel=2)

    def after_batch(self, action: Callable[[], None]) -> None:
        if self.waiting is None:
            action()
        else:
            self.waiting.append(action)

    def end_batch(self) -> None:
        actions = self.waiting or []
        self.waiting = None
        for action in actions:
            action()

    def note(self, text: str) -> None:
        if text not in self.report.notes:
            self.report.notes.append(text)

    def include(self, entry: ModuleReport) -> None:
        if not any(entry is listed for listed in self.report.modules):
            self.report.modules.append(entry)
