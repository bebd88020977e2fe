"""What all the groups of one callback share."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch.fx import GraphModule

from lit_jit.jit.coverage import Meter
from lit_jit.jit.report import JitReport, ModuleReport
from lit_jit.jit.step_code import Habits

# Takes a graph, its compiled form and real inputs. Returns what is wrong, if anything is.
Check = Callable[[GraphModule, Callable[..., object], Sequence[object]], str | None]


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
    faults: list[str] = field(default_factory=list)  # why compiled code had to give way to eager code
    # These are for the tuner.
    check: Check | None = None  # of each graph, before its first run
    rewrite: Callable[[GraphModule], None] | None = None  # of each graph, before it is compiled
    copies_outputs: bool = False  # of each graph
    on_trial: bool = False  # then a fault only drops the plan, and is worth no warning

    @property
    def is_tuned(self) -> bool:
        return self.check is not None

    def warn(self, cause: str, message: str) -> None:
        """One cause, one warning."""
        if cause not in self.warned and not self.on_trial:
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
